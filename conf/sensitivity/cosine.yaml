# The paper's plain cosine.
defaults:
  - concepts
  - _self_

method: cosine
