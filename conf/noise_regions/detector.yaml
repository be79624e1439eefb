# As in annotations.

defaults:
  - /redaction@_here_: detector

# margin: As in `redaction`.

# concepts: As in `redaction`.

# model, threshold: As in `redaction`.
