# A control: as many vectors as `tda` selects, chosen at random.

defaults:
  - tda
  - _self_

_target_: bodhi_exp.grouping.strategies.Random
