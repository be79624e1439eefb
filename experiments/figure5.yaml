# @package _global_
hydra:
  mode: MULTIRUN
  sweeper:
    params:
      dataset: ${sized:sample,mot}
      dataset.limit: ${sized:8,150}
      backbone: ${sized:detr,yolo}
      grouping: bua,tda
      epsilon: 0.001

summary:
  title: "Figure 5: BUA and TDA with EMPA at epsilon 0.001"
  note: >-
    The paper uses PPDPTS, which it does not define and runs as YOLO, on 150 MOT20 frames. At the small size DETR
    stands in; the full size needs backbone.name=FILE. Any other model or data here is a stand-in.
  metrics: [deviation, localization_auroc, bas_p_value]
  x: grouping
  curves: [image/deviation]
  data: mot
  reason: >-
    Deviation is the mean size of the noise on the sensitive vectors, so it equals the scale whichever grouping
    chose them. The groupings differ in what they find: see localization_auroc.
