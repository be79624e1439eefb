# As `concepts`, with the paper's plain cosine similarity to the concept's text.

defaults:
  - concepts
  - _self_

method: cosine
