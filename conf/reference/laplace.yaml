# Noise of that family.

defaults:
  - auto
  - _self_

# The declared distribution.
family: laplace
