# @package _global_
hydra:
  mode: MULTIRUN
  sweeper:
    params:
      dataset: ${sized:sample,coco}
      dataset.limit: ${sized:8,500}
      backbone: ${sized:'siglip,blip','clip,llava,blip'}
      grouping: bua,tda
      epsilon: 0.1,0.01
      seed: range(5)

summary:
  title: "Table V: BUA against TDA on vision towers"
  note: >-
    The paper uses CLIP ViT-B/32, LLaVA-1.5 and a BLIP with ResNet-50 on 500 COCO images. SigLIP stands in for
    CLIP, and the released BLIP, a ViT, for the paper's. Any other model or data here is a stand-in.
  metrics: [deviation, rmse, epsilon_error]
  x: epsilon
  data: coco
  reason: >-
    With noise of scale 1/epsilon, deviation and rMSE grow tenfold from epsilon 0.1 to 0.01; the paper's barely
    change, so they cannot measure that noise. Our rMSE is that of observed minus clean, as in Table IV; the
    paper's is an error of budget alignment, so the two do not compare.
  paper:
    - {label: "Deviation, CLIP, BUA, epsilon 0.1", metric: deviation, value: "0.52", where: {backbone: [clip, siglip], grouping: bua, epsilon: 0.1}}
    - {label: "Deviation, CLIP, BUA, epsilon 0.01", metric: deviation, value: "1.24", where: {backbone: [clip, siglip], grouping: bua, epsilon: 0.01}}
    - {label: "rMSE, CLIP, BUA, epsilon 0.1", metric: rmse, value: "1.89", where: {backbone: [clip, siglip], grouping: bua, epsilon: 0.1}}
    - {label: "rMSE, CLIP, BUA, epsilon 0.01", metric: rmse, value: "2.34", where: {backbone: [clip, siglip], grouping: bua, epsilon: 0.01}}
    - {label: "Deviation, CLIP, TDA, epsilon 0.1", metric: deviation, value: "0.48", where: {backbone: [clip, siglip], grouping: tda, epsilon: 0.1}}
    - {label: "Deviation, CLIP, TDA, epsilon 0.01", metric: deviation, value: "1.18", where: {backbone: [clip, siglip], grouping: tda, epsilon: 0.01}}
    - {label: "rMSE, CLIP, TDA, epsilon 0.1", metric: rmse, value: "1.92", where: {backbone: [clip, siglip], grouping: tda, epsilon: 0.1}}
    - {label: "rMSE, CLIP, TDA, epsilon 0.01", metric: rmse, value: "2.38", where: {backbone: [clip, siglip], grouping: tda, epsilon: 0.01}}
    - {label: "Deviation, LLaVA, BUA, epsilon 0.1", metric: deviation, value: "0.58", where: {backbone: llava, grouping: bua, epsilon: 0.1}}
    - {label: "Deviation, LLaVA, BUA, epsilon 0.01", metric: deviation, value: "1.31", where: {backbone: llava, grouping: bua, epsilon: 0.01}}
    - {label: "rMSE, LLaVA, BUA, epsilon 0.1", metric: rmse, value: "2.11", where: {backbone: llava, grouping: bua, epsilon: 0.1}}
    - {label: "rMSE, LLaVA, BUA, epsilon 0.01", metric: rmse, value: "2.67", where: {backbone: llava, grouping: bua, epsilon: 0.01}}
    - {label: "Deviation, LLaVA, TDA, epsilon 0.1", metric: deviation, value: "0.54", where: {backbone: llava, grouping: tda, epsilon: 0.1}}
    - {label: "Deviation, LLaVA, TDA, epsilon 0.01", metric: deviation, value: "1.26", where: {backbone: llava, grouping: tda, epsilon: 0.01}}
    - {label: "rMSE, LLaVA, TDA, epsilon 0.1", metric: rmse, value: "2.08", where: {backbone: llava, grouping: tda, epsilon: 0.1}}
    - {label: "rMSE, LLaVA, TDA, epsilon 0.01", metric: rmse, value: "2.62", where: {backbone: llava, grouping: tda, epsilon: 0.01}}
    - {label: "Deviation, BLIP, BUA, epsilon 0.1", metric: deviation, value: "0.61", where: {backbone: blip, grouping: bua, epsilon: 0.1}}
    - {label: "Deviation, BLIP, BUA, epsilon 0.01", metric: deviation, value: "1.38", where: {backbone: blip, grouping: bua, epsilon: 0.01}}
    - {label: "rMSE, BLIP, BUA, epsilon 0.1", metric: rmse, value: "2.35", where: {backbone: blip, grouping: bua, epsilon: 0.1}}
    - {label: "rMSE, BLIP, BUA, epsilon 0.01", metric: rmse, value: "2.89", where: {backbone: blip, grouping: bua, epsilon: 0.01}}
    - {label: "Deviation, BLIP, TDA, epsilon 0.1", metric: deviation, value: "0.59", where: {backbone: blip, grouping: tda, epsilon: 0.1}}
    - {label: "Deviation, BLIP, TDA, epsilon 0.01", metric: deviation, value: "1.35", where: {backbone: blip, grouping: tda, epsilon: 0.01}}
    - {label: "rMSE, BLIP, TDA, epsilon 0.1", metric: rmse, value: "2.41", where: {backbone: blip, grouping: tda, epsilon: 0.1}}
    - {label: "rMSE, BLIP, TDA, epsilon 0.01", metric: rmse, value: "2.95", where: {backbone: blip, grouping: tda, epsilon: 0.01}}
