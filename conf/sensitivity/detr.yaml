# As in siglip.

defaults:
  - /backbone/detr@model
  - _self_

_target_: bodhi_exp.sensitivity.concepts.Concepts
