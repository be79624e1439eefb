# @package _global_
# the paper's FORA result. Give pruning.checkpoint, dataset and dataset.root.
defaults:
  - override /task: attack
  - override /attack: fora
  - _self_

dataset:
  limit: ${sized:100,null}
attack:
  steps: ${sized:200,2000}

summary:
  title: "QPriv-VL: the paper's FORA result"
  note: Where works_undefended is 0, the attack fails with no defence too, so there is no conclusion about any.
  metrics: [psnr, psnr_baseline, works, works_undefended]
  x: pruning
  data: vqa_rad
  pruner: true
  reason: >-
    The paper gives no baseline, so its drop of 2 dB may lie wholly below the mean image. Our substitute starts from
    the public model. Add adapter=DIR for a tuned client.
  paper:
    - {label: "PSNR, no pruning", metric: psnr, value: "14.39", where: {pruning: none}}
    - {label: "PSNR, DTP", metric: psnr, value: "12.42", where: {pruning: dtp}}
    - {label: "The mean image's PSNR", metric: psnr_baseline, value: "not given", where: {pruning: none}}
    - {label: "1 if it works undefended; with 0, no conclusion", metric: works, value: "not given", where: {pruning: none}}

hydra:
  mode: MULTIRUN
  sweeper:
    params:
      vlm: ${sized:smolvlm,llava}
      paradigm: ${sized:split,'split,u_shaped'}
      pruning: ${sized:'none,dtp','none,fixed,dtp'}
