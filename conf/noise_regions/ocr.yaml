defaults:
  - /redaction@_here_: ocr
