# Faulty: Gaussian in place of Laplace noise or the reverse, with the same variance.

defaults:
  - laplace
  - _self_

_target_: bodhi_exp.mechanisms.faults.WrongFamily
