# Improved deep leakage from gradients: fits one example's answer and visual tokens to its gradient.

defaults:
  - _self_
  - override /paradigm@_global_.paradigm: federated

_target_: bodhi_exp.attacks.idlg.Idlg
# The most images that are attacked. For `span` they are also the gallery, which must be large enough for two
# updates.
images: 12
# With no adapter, the model first trains for so many steps on public examples. Before the first, LoRA's A has no
# gradient.
earlier_steps: 4
# For each victim whose gradient shows the span of its visual tokens.
unmixing_steps: 300
steps: 30
# How many of the commonest public answers are tried.
candidates: 8
side: 224
public_images: null
views: 0
effort: ${effort}
judge: auto
