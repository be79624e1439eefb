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
  metrics: [epsilon_error, deviation]
  x: epsilon
  data: coco
  reason: >-
    The paper's deviation cannot be compared: Laplace noise has a mean size of 1/epsilon on any model, and the paper's
    barely changes with epsilon. Its rMSE is an error of budget alignment, whose unit it does not give. Ours is the root
    mean square of the measured epsilon less the declared one.
  paper:
    - {label: "rMSE, CLIP, BUA, epsilon 0.1", metric: epsilon_hat, about: epsilon_declared, value: "1.89", where: {backbone: [clip, siglip], grouping: bua, epsilon: 0.1}}
    - {label: "rMSE, CLIP, BUA, epsilon 0.01", metric: epsilon_hat, about: epsilon_declared, value: "2.34", where: {backbone: [clip, siglip], grouping: bua, epsilon: 0.01}}
    - {label: "rMSE, CLIP, TDA, epsilon 0.1", metric: epsilon_hat, about: epsilon_declared, value: "1.92", where: {backbone: [clip, siglip], grouping: tda, epsilon: 0.1}}
    - {label: "rMSE, CLIP, TDA, epsilon 0.01", metric: epsilon_hat, about: epsilon_declared, value: "2.38", where: {backbone: [clip, siglip], grouping: tda, epsilon: 0.01}}
    - {label: "rMSE, LLaVA, BUA, epsilon 0.1", metric: epsilon_hat, about: epsilon_declared, value: "2.11", where: {backbone: llava, grouping: bua, epsilon: 0.1}}
    - {label: "rMSE, LLaVA, BUA, epsilon 0.01", metric: epsilon_hat, about: epsilon_declared, value: "2.67", where: {backbone: llava, grouping: bua, epsilon: 0.01}}
    - {label: "rMSE, LLaVA, TDA, epsilon 0.1", metric: epsilon_hat, about: epsilon_declared, value: "2.08", where: {backbone: llava, grouping: tda, epsilon: 0.1}}
    - {label: "rMSE, LLaVA, TDA, epsilon 0.01", metric: epsilon_hat, about: epsilon_declared, value: "2.62", where: {backbone: llava, grouping: tda, epsilon: 0.01}}
    - {label: "rMSE, BLIP, BUA, epsilon 0.1", metric: epsilon_hat, about: epsilon_declared, value: "2.35", where: {backbone: blip, grouping: bua, epsilon: 0.1}}
    - {label: "rMSE, BLIP, BUA, epsilon 0.01", metric: epsilon_hat, about: epsilon_declared, value: "2.89", where: {backbone: blip, grouping: bua, epsilon: 0.01}}
    - {label: "rMSE, BLIP, TDA, epsilon 0.1", metric: epsilon_hat, about: epsilon_declared, value: "2.41", where: {backbone: blip, grouping: tda, epsilon: 0.1}}
    - {label: "rMSE, BLIP, TDA, epsilon 0.01", metric: epsilon_hat, about: epsilon_declared, value: "2.95", where: {backbone: blip, grouping: tda, epsilon: 0.01}}
