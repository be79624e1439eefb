# @package _global_
defaults:
  - override /backbone: detr
  - _self_

hydra:
  mode: MULTIRUN
  sweeper:
    params:
      dataset: ${sized:sample,mot}
      dataset.limit: ${sized:4,150}
      grouping: both,tda,bua
      assessor: empa,rmse
      epsilon: 0.1,0.01
      seed: ${sized:'range(2)','range(5)'}

summary:
  title: "Table VIII: the ablation on MOT"
  note: >-
    The paper uses PPDPTS, which it does not define, on MOT20. DETR stands in for it. Any other model or data here
    is a stand-in. grouping=both with assessor=empa is the full pipeline; assessor=rmse is the one without EMPA.
  metrics: [epsilon_error, localization_auroc, recall]
  x: grouping
  data: mot
  reason: >-
    The paper's deviation cannot be compared: Laplace noise has a mean size of 1/epsilon on any model, and the paper's
    barely changes with epsilon.
    Our epsilon does not come from EMPA, so there is no row without it.
