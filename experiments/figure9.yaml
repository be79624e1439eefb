# @package _global_
defaults:
  - override /dataset: synthetic
  - override /mechanism: gaussian
  - _self_

task:
  feature_plots: true

hydra:
  mode: MULTIRUN
  sweeper:
    params:
      seed: 0

summary:
  title: "Figure 9: sensitive and other values (left panel)"
  note: >-
    The paper's own protocol, the same at both sizes.
  metrics: [noise_to_feature]
  pictures: [features]
  reason: >-
    The synthetic labels are independent of the clean features, so only the noise sets the two groups apart.
