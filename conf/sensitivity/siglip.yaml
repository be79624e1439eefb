# From that model, whatever the backbone is.

defaults:
  - /backbone/siglip@model
  - _self_

_target_: bodhi_exp.sensitivity.concepts.Concepts

# model: The model whose top layer gives the scores. It takes that backbone's keys, as in `sensitivity.model.name`.

# +background: The words for `contrast`. A detector does not use them.

# +fallback, +method: As for `concepts`. With a `model`, no fallback is used.
