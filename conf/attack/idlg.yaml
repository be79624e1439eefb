defaults:
  - _self_
  - override /paradigm@_global_.paradigm: federated

_target_: bodhi_exp.attacks.idlg.Idlg
images: 4  # victims
steps: 30  # of gradient matching, for each
candidates: 8  # how many common answers are tried
side: 224
