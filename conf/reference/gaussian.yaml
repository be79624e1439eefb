defaults:
  - auto
  - _self_

family: gaussian
