# @package _global_
# QPriv-VL's iDLG result. Give `pruning.checkpoint`, `dataset` and `dataset.root`.

defaults:
  - override /task: attack
  - override /attack: idlg
  - override /plant: code
  - _self_

vqa_split: official
dataset:
  limit: ${sized:100,null}
attack:
  images: ${sized:16,50}
  steps: ${sized:30,1000}

summary:
  title: "QPriv-VL: the paper's iDLG result"
  note: Where works_undefended is 0, the attack fails with no defence too, so there is no conclusion about any.
  metrics: [digit_accuracy, recovered, likeness, likeness_baseline, psnr, psnr_baseline, token_cosine, answers_recovered, works, works_undefended]
  x: pruning
  data: vqa_rad
  pruner: true
  reason: >-
    The paper finds poor reconstructions with and without pruning. A poor picture is not privacy, so we also read a planted code.
  paper:
    - {label: "PSNR, no pruning", metric: psnr, value: "poor; no figure in our source", where: {pruning: none}}
    - {label: "PSNR, DTP", metric: psnr, value: "poor; no figure in our source", where: {pruning: dtp}}
    - {label: "The mean image's PSNR", metric: psnr_baseline, value: "not given", where: {pruning: none}}
    - {label: "Digits of a planted code that are read, no pruning", metric: digit_accuracy, value: "not given", where: {pruning: none}}
    - {label: "The same with DTP", metric: digit_accuracy, value: "not given", where: {pruning: dtp}}
    - {label: "1 if it works undefended; with 0, no conclusion", metric: works, value: "not given", where: {pruning: none}}

hydra:
  mode: MULTIRUN
  sweeper:
    params:
      vlm: ${sized:smolvlm,llava}
      paradigm: federated
      pruning: none,fixed,dtp
