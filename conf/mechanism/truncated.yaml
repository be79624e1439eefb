# Faulty: the noise's tails are clamped.

defaults:
  - laplace
  - _self_

_target_: bodhi_exp.mechanisms.faults.Truncated
# Where the noise is clamped, in multiples of its scale.
bound: 3.0
