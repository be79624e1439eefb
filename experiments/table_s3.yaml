# @package _global_
defaults:
  - override /backbone: detr
  - _self_

hydra:
  mode: MULTIRUN
  sweeper:
    params:
      dataset: ${sized:sample,coco}
      dataset.limit: ${sized:4,500}
      grouping: both,tda,bua
      assessor: empa,rmse
      epsilon: 0.1,0.01
      seed: ${sized:'range(2)','range(5)'}

summary:
  title: "Table S3: the ablation on DETR"
  note: >-
    The paper uses DETR and does not name the images. Any other model or data here is a stand-in. grouping=both
    with assessor=empa is the full pipeline; assessor=rmse is the one without EMPA.
  metrics: [epsilon_error, localization_auroc, recall]
  x: grouping
  data: coco
  reason: >-
    The paper's deviation cannot be compared: Laplace noise has a mean size of 1/epsilon on any model, and the paper's
    barely changes with epsilon. Its rMSE is an error of budget alignment, whose unit it does not give. Ours is the root
    mean square of the measured epsilon less the declared one.
    Our epsilon does not come from EMPA, so there is no row without it.
  paper:
    - {label: "rMSE, full, epsilon 0.1", metric: epsilon_hat, about: epsilon_declared, value: "0.36 ± 0.00", where: {grouping: both, assessor: empa, epsilon: 0.1}}
    - {label: "rMSE, without BUA, epsilon 0.1", metric: epsilon_hat, about: epsilon_declared, value: "0.36 ± 0.00", where: {grouping: tda, assessor: empa, epsilon: 0.1}}
    - {label: "rMSE, without TDA, epsilon 0.1", metric: epsilon_hat, about: epsilon_declared, value: "0.36 ± 0.00", where: {grouping: bua, assessor: empa, epsilon: 0.1}}
