defaults:
  - _self_
  - override /paradigm@_global_.paradigm: split

_target_: bodhi_exp.attacks.fora.Fora
steps: 200  # of training the substitute
side: 224
