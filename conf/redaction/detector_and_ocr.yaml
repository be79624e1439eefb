defaults:
  - detector@first
  - ocr@second
  - _self_

_target_: bodhi_exp.redaction.base.Several
