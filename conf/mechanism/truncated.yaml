defaults:
  - laplace
  - _self_

_target_: bodhi_exp.mechanisms.faults.Truncated
bound: 3.0
