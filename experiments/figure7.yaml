# @package _global_
defaults:
  - override /dataset: synthetic
  - override /mechanism: gaussian
  - _self_

noise_on: groups
tau: 0.7

hydra:
  mode: MULTIRUN
  sweeper:
    params:
      grouping: bua,tda,random
      epsilon: 0.1,0.01,0.001
      seed: range(5)

summary:
  title: "Figure 7: EMPA's bias against the budget"
  note: >-
    The paper's own protocol, the same at both sizes. The labels are the scores.
  metrics: [bias, uniform_distance, precision]
  x: epsilon
  reason: >-
    Under correct noise, Bias is sampling error whichever vectors are grouped, so it cannot rank groupings;
    precision does. The synthetic labels are unrelated to the features and between layers, so MDAV's sharing and
    TDA's links only blur them.
