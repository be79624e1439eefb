# @package _global_
# Does the audit catch too little noise, whatever its size? The declared noise is 0.1, 1 or 10 times the features'
# spread, and 100%, 90% or 50% of it is applied.

defaults:
  - override /mechanism: wrong_scale
  - _self_

hydra:
  mode: MULTIRUN
  sweeper:
    params:
      dataset: ${sized:sample,coco}
      dataset.limit: ${sized:61,500}
      task.noise_to_feature: 0.1,1.0,10.0
      mechanism.factor: 1.0,0.9,0.5
      seed: range(5)

summary:
  title: "Noise-to-feature ratio against applied scale"
  note: >-
    This grid sets the noise by the features' spread. mechanism.factor=1.0 is
    correct noise.
  metrics: [flagged, bas_p_value, scale_ratio]
  x: task.noise_to_feature
