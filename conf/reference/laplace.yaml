defaults:
  - auto
  - _self_

family: laplace
