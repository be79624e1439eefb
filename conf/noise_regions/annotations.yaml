defaults:
  - /redaction@_here_: annotations
