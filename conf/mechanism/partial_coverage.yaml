# Faulty: some vectors stay clean.

defaults:
  - laplace
  - _self_

_target_: bodhi_exp.mechanisms.faults.PartialCoverage
# The chance that a vector gets noise.
share: 0.9
