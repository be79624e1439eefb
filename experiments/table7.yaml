# @package _global_
defaults:
  - override /grouping: bua
  - _self_

hydra:
  mode: MULTIRUN
  sweeper:
    params:
      dataset: ${sized:sample,coco}
      dataset.limit: ${sized:8,500}
      backbone: ${sized:'siglip,blip','clip,blip'}
      epsilon: 0.1,0.01
      seed: range(5)

summary:
  title: "Table VII: rMSE and EMPA on vision towers"
  note: >-
    The paper uses CLIP ViT-B/32, LLaVA-1.5 and a BLIP with ResNet-50 on 500 COCO images. SigLIP stands in for
    CLIP, and the released BLIP, a ViT, for the paper's. Any other model or data here is a stand-in.
  metrics: [rmse, uniform_distance, bas_p_value]
  x: epsilon
  data: coco
  reason: >-
    With noise of scale 1/epsilon, deviation and rMSE grow tenfold from epsilon 0.1 to 0.01; the paper's barely
    change, so they cannot measure that noise. The paper's EMPA figure is the distance from uniform of a five-
    component mixture that has collapsed (the square root of 0.8); with K = 4 it cannot exceed 0.866. Ours is that
    distance for a working fit.
  paper:
    - {label: "rMSE, CLIP, epsilon 0.1", metric: rmse, value: "0.059 ± 0.004", where: {backbone: [clip, siglip], epsilon: 0.1}}
    - {label: "rMSE, CLIP, epsilon 0.01", metric: rmse, value: "0.058 ± 0.004", where: {backbone: [clip, siglip], epsilon: 0.01}}
    - {label: "rMSE, BLIP, epsilon 0.1", metric: rmse, value: "1.51 ± 0.48", where: {backbone: blip, epsilon: 0.1}}
    - {label: "rMSE, BLIP, epsilon 0.01", metric: rmse, value: "1.32 ± 0.50", where: {backbone: blip, epsilon: 0.01}}
    - {label: "EMPA, CLIP, epsilon 0.1", metric: uniform_distance, value: "0.894 ± 0.000", where: {backbone: [clip, siglip], epsilon: 0.1}}
    - {label: "EMPA, BLIP, epsilon 0.1", metric: uniform_distance, value: "0.894 ± 0.000", where: {backbone: blip, epsilon: 0.1}}
