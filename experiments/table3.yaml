# @package _global_
defaults:
  - override /backbone: detr
  - override /grouping: bua
  - override /assessor: all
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
  title: "Table III: distances on detector backbones"
  note: >-
    The paper uses 150 MOT20 frames. Any other model or data here is a stand-in. PPDPTS and MDCRF are not defined
    in the paper, whose code runs one YOLO for both: add backbone=yolo backbone.name=FILE for those rows.
  metrics: [chi_square, kl, mmd, uniform_distance, bas_p_value]
  x: epsilon
  data: mot
  reason: >-
    The paper labels these columns rMSE without saying of what; ours are the distances of Table IV. The paper's
    EMPA figure is the distance from uniform of a five-component mixture that has collapsed (the square root of
    0.8); with K = 4 it cannot exceed 0.866. Ours is that distance for a working fit.
  paper:
    - {label: "Chi-square, DETR, epsilon 0.1", metric: chi_square, value: "0.36 ± 0.00", where: {backbone: detr, epsilon: 0.1}}
    - {label: "K-L, DETR, epsilon 0.1", metric: kl, value: "0.47 ± 0.07", where: {backbone: detr, epsilon: 0.1}}
    - {label: "MMD, DETR, epsilon 0.1", metric: mmd, value: "0.005 ± 0.000", where: {backbone: detr, epsilon: 0.1}}
    - {label: "EMPA, DETR, epsilon 0.1", metric: uniform_distance, value: "0.63 ± 0.13", where: {backbone: detr, epsilon: 0.1}}
    - {label: "Chi-square, MDCRF and PPDPTS", metric: chi_square, value: "0.40 ± 0.01", where: {backbone: yolo, epsilon: 0.1}}
    - {label: "K-L, MDCRF and PPDPTS", metric: kl, value: "0.01 ± 0.00", where: {backbone: yolo, epsilon: 0.1}}
    - {label: "MMD, MDCRF and PPDPTS", metric: mmd, value: "0.001 ± 0.000", where: {backbone: yolo, epsilon: 0.1}}
    - {label: "EMPA, MDCRF and PPDPTS", metric: uniform_distance, value: "0.89 ± 0.00", where: {backbone: yolo, epsilon: 0.1}}
