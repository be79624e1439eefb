# Faulty: every image and layer gets the same draws.

defaults:
  - laplace
  - _self_

_target_: bodhi_exp.mechanisms.faults.ReusedSeed
