# The paper's score: the plain cosine similarity between a patch and a concept's text.
defaults:
  - concepts
  - _self_

method: cosine
