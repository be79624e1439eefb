defaults:
  - /backbone/siglip@model
  - _self_

_target_: bodhi_exp.sensitivity.concepts.Concepts
