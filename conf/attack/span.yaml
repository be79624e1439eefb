defaults:
  - _self_
  - override /paradigm@_global_.paradigm: federated

_target_: bodhi_exp.attacks.span.Span
sees: example  # the gradient of one example; step: of one step of the schedule; round: the client's real update
round: 2  # the round that is attacked; at the start of round 1, LoRA's matrix B is 0, so A has no gradient
images: 64  # the largest size of the gallery, whose images are the victims
