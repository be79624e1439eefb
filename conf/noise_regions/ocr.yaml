# As in annotations.

defaults:
  - /redaction@_here_: ocr

# patterns: As in `redaction`.
