# Faulty: one draw is added to all channels of a vector.

defaults:
  - laplace
  - _self_

_target_: bodhi_exp.mechanisms.faults.Broadcast
