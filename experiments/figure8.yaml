# @package _global_
defaults:
  - override /dataset: synthetic
  - override /mechanism: gaussian
  - override /assessor: all
  - _self_

hydra:
  mode: MULTIRUN
  sweeper:
    params:
      epsilon: 0.1,0.01,0.001
      seed: range(5)

summary:
  title: "Figure 8: the distances against the budget"
  note: >-
    The paper's own protocol, the same at both sizes.
  metrics: [rmse, chi_square, kl, mmd]
  x: epsilon
  reason: >-
    These are Table IV's columns, and differ from the paper's only by the random draws.
