defaults:
  - _self_
  - override /paradigm@_global_.paradigm: split

_target_: bodhi_exp.attacks.fsha.Fsha
steps: 60  # the victim's micro-batches, at schedule.batch_size and schedule.learning_rate
pilot_rate: 3.0e-4
side: 224
