# @package _global_
defaults:
  - override /backbone: detr
  - override /grouping: bua
  - override /assessor: wass1
  - _self_

hydra:
  mode: MULTIRUN
  sweeper:
    params:
      dataset: ${sized:sample,mot}
      dataset.limit: ${sized:4,150}
      epsilon: 0.1,0.01
      seed: range(5)

summary:
  title: "Table S2: Wass-1 on detector backbones"
  note: >-
    The paper uses 150 MOT20 frames. Any other model or data here is a stand-in. PPDPTS and MDCRF are not defined
    in the paper, whose code runs one YOLO for both: add backbone=yolo backbone.name=FILE for those rows.
  metrics: [wass1, wass1_p_value]
  x: epsilon
  data: mot
  reason: >-
    With noise of scale 1/epsilon, Wass-1 grows about tenfold from epsilon 0.1 to 0.01, as in the paper's own
    Table IV; here the paper's barely changes.
  paper:
    - {label: "Wass-1, DETR, epsilon 0.1", metric: wass1, value: "0.0893 ± 0.00057", where: {backbone: detr, epsilon: 0.1}}
    - {label: "Wass-1, DETR, epsilon 0.01", metric: wass1, value: "0.0907 ± 0.00060", where: {backbone: detr, epsilon: 0.01}}
    - {label: "Wass-1, MDCRF and PPDPTS, epsilon 0.1", metric: wass1, value: "0.0334 ± 0.00078", where: {backbone: yolo, epsilon: 0.1}}
    - {label: "Wass-1, MDCRF and PPDPTS, epsilon 0.01", metric: wass1, value: "0.0335 ± 0.00076", where: {backbone: yolo, epsilon: 0.01}}
