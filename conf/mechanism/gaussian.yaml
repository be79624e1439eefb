defaults:
  - laplace
  - _self_

family: gaussian
