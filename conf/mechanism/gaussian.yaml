# As in laplace.

defaults:
  - laplace
  - _self_

family: gaussian
