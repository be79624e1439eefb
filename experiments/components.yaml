# @package _global_
# What each part of the grouping changes. Give `dataset.root`.

defaults:
  - override /dataset: coco
  - _self_

dataset:
  folds: 10
replicates: 0

hydra:
  mode: MULTIRUN
  sweeper:
    params:
      grouping.mdav: true,false
      grouping.ncp: true,false
      grouping.links: true,false
      grouping.link_weight: 0.8,0.0
      dataset.fold: range(10)

summary:
  title: "What each part of the grouping changes"
  note: >-
    TDA, with each of its parts on and off, on ten disjoint folds. With link_weight=0 no score is passed down.
  metrics: [localization_auroc, precision, recall, group_share]
  over: [dataset.fold, seed]
  paired: true
  x: grouping.link_weight
