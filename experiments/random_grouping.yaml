# @package _global_
hydra:
  mode: MULTIRUN
  sweeper:
    params:
      dataset: ${sized:sample,coco}
      dataset.limit: ${sized:61,500}
      grouping: random,bua,tda,both
      seed: range(5)

summary:
  title: "Random against structured grouping"
  note: >-
    The random grouping selects as many patches as TDA does, blindly.
  metrics: [localization_auroc, precision, recall, random_precision, bias, flagged]
  x: grouping
