# A vector is sensitive if either strategy says so, and has the mean of their scores. This is our definition of the
# paper's full pipeline.

defaults:
  - tda
  - _self_

_target_: bodhi_exp.grouping.strategies.Both
