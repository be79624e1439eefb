# @package _global_
# The effect of the grouping, against that of the noise's scale.

hydra:
  mode: MULTIRUN
  sweeper:
    params:
      dataset: ${sized:sample,coco}
      dataset.limit: ${sized:61,500}
      grouping: random,bua,tda
      epsilon: 10,1,0.1
      seed: range(5)

summary:
  title: "Fixed partition against fixed scale"
  note: >-
    Along a line the partition is fixed and the scale varies; across lines the scale is fixed.
  metrics: [bas, bias, uniform_distance]
  x: epsilon
