# Faulty: a multiple of the declared scale.

defaults:
  - laplace
  - _self_

_target_: bodhi_exp.mechanisms.faults.WrongScale
# The applied scale over the declared one.
factor: 0.9
