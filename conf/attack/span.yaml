# Tells from a federated client's gradients or update which images and words it trained on.

defaults:
  - _self_
  - override /paradigm@_global_.paradigm: federated

_target_: bodhi_exp.attacks.span.Span
# What the server gets: the gradient of one `example` or of one `step`, or the client's update after a `round`.
sees: example
# The round that is attacked. At the start of round 1 LoRA's B is zero, so A has no gradient.
round: 2
images: 64
