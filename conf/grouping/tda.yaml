defaults:
  - bua
  - _self_

_target_: bodhi_exp.grouping.strategies.Tda
link_weight: 0.8
links: true
