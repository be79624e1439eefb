# Only the tokens under the boxes of that [`redaction`](docs/reference/settings.md#redaction).

defaults:
  - /redaction@_here_: annotations
