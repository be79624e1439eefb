# From the backbone's own text encoder or detection head. If it has neither, from `fallback`.

defaults:
  - /backbone/siglip@fallback
  - _self_

_target_: bodhi_exp.sensitivity.concepts.Concepts
# `contrast` sets a patch's likeness to the concepts against its likeness to the `background` words. `cosine` takes
# the former alone.
method: contrast

# fallback: The model that scores for a backbone that cannot.

# +model: Another model to give the scores. `null` is the audited backbone.
