# The feature-space hijacking attack: a malicious server trains the client to send what it can decode.

defaults:
  - _self_
  - override /paradigm@_global_.paradigm: split

_target_: bodhi_exp.attacks.fsha.Fsha
steps: 300
# pilot_steps, pilot_rate: The training steps and the learning rate of the pilot: the server's own encoder, towards
# which it steers the client. `null` is as many as `steps`.
pilot_steps: null
pilot_rate: 3.0e-4
prune_in_training: true
side: 224
public_images: null
views: 0
effort: ${effort}
judge: auto
