# @package _global_
# The audit on ten folds of COCO. Give `dataset.root`.

defaults:
  - override /dataset: coco
  - _self_

dataset:
  folds: 10

hydra:
  mode: MULTIRUN
  sweeper:
    params:
      grouping: bua,tda,both
      epsilon: 0.1,0.01,0.001
      dataset.fold: range(10)

summary:
  title: "Ten folds of COCO"
  note: >-
    Each fold is audited on its own. The paper names ten folds and does not say how it uses them; nothing here is
    trained, so they are disjoint samples.
  metrics: [localization_auroc, localization_auroc_centre, precision, recall, epsilon_error, flagged]
  over: [dataset.fold, seed]
  x: grouping
