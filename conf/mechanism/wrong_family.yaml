defaults:
  - laplace
  - _self_

_target_: bodhi_exp.mechanisms.faults.WrongFamily
