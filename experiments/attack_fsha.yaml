# @package _global_
# QPriv-VL's FSHA result. Give `pruning.checkpoint`, `dataset` and `dataset.root`.

defaults:
  - override /task: attack
  - override /attack: fsha
  - override /plant: code
  - _self_

vqa_split: official
dataset:
  limit: ${sized:100,null}
attack:
  steps: ${sized:200,2000}
  pilot_steps: ${sized:60,2000}
  pilot_rate: ${sized:1.0e-3,3.0e-4}
paradigm:
  cut: ${sized:3,null}
schedule:
  batch_size: ${sized:2,16}
  learning_rate: ${sized:1.0e-3,1.0e-4}

summary:
  title: "QPriv-VL: the paper's FSHA result"
  note: Where works_undefended is 0, the attack fails with no defence too, so there is no conclusion about any.
  metrics: [digit_accuracy, recovered, likeness, likeness_baseline, psnr, psnr_baseline, psnr_over_passive_lead, works, works_undefended]
  x: pruning
  data: vqa_rad
  pruner: true
  reason: >-
    The paper gives no baseline. A PSNR near the mean image's says nothing about a defence, so we also read a planted code.
  paper:
    - {label: "PSNR, no pruning", metric: psnr, value: "low; no figure in our source", where: {pruning: none, attack.prune_in_training: "true"}}
    - {label: "PSNR, DTP", metric: psnr, value: "14.0", where: {pruning: dtp, attack.prune_in_training: "true"}}
    - {label: "The mean image's PSNR", metric: psnr_baseline, value: "not given", where: {pruning: none, attack.prune_in_training: "true"}}
    - {label: "Digits of a planted code that are read, no pruning", metric: digit_accuracy, value: "not given", where: {pruning: none, attack.prune_in_training: "true"}}
    - {label: "The same with DTP", metric: digit_accuracy, value: "not given", where: {pruning: dtp, attack.prune_in_training: "true"}}
    - {label: "1 if it works undefended; with 0, no conclusion", metric: works, value: "not given", where: {pruning: none, attack.prune_in_training: "true"}}

hydra:
  mode: MULTIRUN
  sweeper:
    params:
      vlm: ${sized:smolvlm,llava}
      paradigm: ${sized:split,'split,u_shaped'}
      pruning: none,fixed,dtp
      attack.prune_in_training: true,false
