# The boxes of both `detector` and `ocr`.

defaults:
  - detector@first
  - ocr@second
  - _self_

_target_: bodhi_exp.redaction.base.Several

# first, second: The two parts, each with its own keys, as in `redaction.first.threshold`.

# +margin: A margin on top of each part's own.
