# @package _global_
hydra:
  mode: MULTIRUN
  sweeper:
    params:
      dataset: ${sized:sample,coco}
      dataset.limit: ${sized:8,500}
      grouping: both,tda,bua
      assessor: empa,rmse
      epsilon: 0.1,0.01
      seed: ${sized:'range(2)','range(5)'}

summary:
  title: "Table VIII: the ablation on COCO"
  note: >-
    The paper does not name the backbone for COCO. Any other model or data here is a stand-in. grouping=both with
    assessor=empa is the full pipeline; assessor=rmse is the one without EMPA.
  metrics: [deviation, rmse, localization_auroc, recall]
  x: grouping
  data: coco
  reason: >-
    With noise of scale 1/epsilon, deviation and rMSE grow tenfold from epsilon 0.1 to 0.01; the paper's barely
    change, so they cannot measure that noise. Its row without EMPA is the full row times a constant; an assessor
    only observes the noise, so here it changes neither figure. Its rMSE is an error of budget alignment and ours is the
    noise's size, so the two do not compare.
  paper:
    - {label: "Deviation, full, epsilon 0.1", metric: deviation, value: "0.22", where: {grouping: both, assessor: empa, epsilon: 0.1}}
    - {label: "Deviation, full, epsilon 0.01", metric: deviation, value: "0.22", where: {grouping: both, assessor: empa, epsilon: 0.01}}
    - {label: "rMSE, full, epsilon 0.1", metric: rmse, value: "0.36", where: {grouping: both, assessor: empa, epsilon: 0.1}}
    - {label: "rMSE, full, epsilon 0.01", metric: rmse, value: "0.36", where: {grouping: both, assessor: empa, epsilon: 0.01}}
    - {label: "Deviation, without BUA, epsilon 0.1", metric: deviation, value: "0.22", where: {grouping: tda, assessor: empa, epsilon: 0.1}}
    - {label: "Deviation, without BUA, epsilon 0.01", metric: deviation, value: "0.22", where: {grouping: tda, assessor: empa, epsilon: 0.01}}
    - {label: "rMSE, without BUA, epsilon 0.1", metric: rmse, value: "0.36", where: {grouping: tda, assessor: empa, epsilon: 0.1}}
    - {label: "rMSE, without BUA, epsilon 0.01", metric: rmse, value: "0.36", where: {grouping: tda, assessor: empa, epsilon: 0.01}}
    - {label: "Deviation, without TDA, epsilon 0.1", metric: deviation, value: "0.22", where: {grouping: bua, assessor: empa, epsilon: 0.1}}
    - {label: "Deviation, without TDA, epsilon 0.01", metric: deviation, value: "0.22", where: {grouping: bua, assessor: empa, epsilon: 0.01}}
    - {label: "rMSE, without TDA, epsilon 0.1", metric: rmse, value: "0.36", where: {grouping: bua, assessor: empa, epsilon: 0.1}}
    - {label: "rMSE, without TDA, epsilon 0.01", metric: rmse, value: "0.36", where: {grouping: bua, assessor: empa, epsilon: 0.01}}
    - {label: "Deviation, without EMPA, epsilon 0.1", metric: deviation, value: "0.22", where: {grouping: both, assessor: rmse, epsilon: 0.1}}
    - {label: "Deviation, without EMPA, epsilon 0.01", metric: deviation, value: "0.22", where: {grouping: both, assessor: rmse, epsilon: 0.01}}
    - {label: "rMSE, without EMPA, epsilon 0.1", metric: rmse, value: "0.6", where: {grouping: both, assessor: rmse, epsilon: 0.1}}
    - {label: "rMSE, without EMPA, epsilon 0.01", metric: rmse, value: "0.61", where: {grouping: both, assessor: rmse, epsilon: 0.01}}
