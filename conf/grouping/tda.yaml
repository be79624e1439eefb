# The paper's top-down strategy: each layer's scores are blended with those of the layer above.

defaults:
  - bua
  - _self_

_target_: bodhi_exp.grouping.strategies.Tda
# The weight, from 0 to 1, of the score in the layer above.
link_weight: 0.8
# Also select a vector that passes on its own score and lies under the group above.
links: true
