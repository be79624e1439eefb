defaults:
  - /backbone/siglip@fallback
  - _self_

_target_: bodhi_exp.sensitivity.concepts.Concepts
method: contrast
