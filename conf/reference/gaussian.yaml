# As in laplace.

defaults:
  - auto
  - _self_

family: gaussian
