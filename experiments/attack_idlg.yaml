# @package _global_
# the paper's iDLG result. Give pruning.checkpoint, dataset and dataset.root.
defaults:
  - override /task: attack
  - override /attack: idlg
  - _self_

vqa_split: official
dataset:
  limit: ${sized:100,null}
attack:
  images: ${sized:3,20}
  steps: ${sized:20,1000}

summary:
  title: "QPriv-VL: the paper's iDLG result"
  note: Where works_undefended is 0, the attack fails with no defence too, so there is no conclusion about any.
  metrics: [psnr, psnr_baseline, token_cosine, answers_recovered, works, works_undefended]
  x: pruning
  data: vqa_rad
  pruner: true
  reason: >-
    The paper finds poor reconstructions with and without pruning. An attack that fails undefended credits no defence.
  paper:
    - {label: "PSNR, no pruning", metric: psnr, value: "poor; no figure in our source", where: {pruning: none}}
    - {label: "PSNR, DTP", metric: psnr, value: "poor; no figure in our source", where: {pruning: dtp}}
    - {label: "The mean image's PSNR", metric: psnr_baseline, value: "not given", where: {pruning: none}}
    - {label: "1 if it works undefended; with 0, no conclusion", metric: works, value: "not given", where: {pruning: none}}

hydra:
  mode: MULTIRUN
  sweeper:
    params:
      vlm: ${sized:smolvlm,llava}
      paradigm: federated
      pruning: ${sized:'none,dtp','none,fixed,dtp'}
