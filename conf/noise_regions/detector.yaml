defaults:
  - /redaction@_here_: detector
