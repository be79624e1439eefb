# Faulty: nothing is clipped. It needs `clip_norm`.

defaults:
  - laplace
  - _self_

_target_: bodhi_exp.mechanisms.faults.SkippedClip
