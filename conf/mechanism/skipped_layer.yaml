# Faulty: one layer stays clean.

defaults:
  - laplace
  - _self_

_target_: bodhi_exp.mechanisms.faults.SkippedLayer
# The clean layer, counted from 0, or from the top if negative.
layer: -1
