defaults:
  - laplace
  - _self_

_target_: bodhi_exp.mechanisms.faults.PartialCoverage
share: 0.9
