# @package _global_
hydra:
  mode: MULTIRUN
  sweeper:
    params:
      dataset: ${sized:sample,coco}
      dataset.limit: ${sized:61,500}
      grouping: bua,tda
      grouping.ncp: true,false

summary:
  title: "With and without NCP"
  note: >-
    On one set of images. experiment=components gives the change with an interval over folds.
  metrics: [localization_auroc, precision, recall, random_precision, ncp_sensitive]
  x: grouping
