defaults:
  - tda
  - _self_

_target_: bodhi_exp.grouping.strategies.Random
