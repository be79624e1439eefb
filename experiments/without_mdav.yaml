# @package _global_
hydra:
  mode: MULTIRUN
  sweeper:
    params:
      dataset: ${sized:sample,coco}
      dataset.limit: ${sized:61,500}
      grouping: bua,tda
      grouping.mdav: true,false

summary:
  title: "With and without MDAV"
  note: >-
    Groups do not depend on the seed, so one is enough.
  metrics: [localization_auroc, precision, recall, random_precision, ncp_sensitive]
  x: grouping
