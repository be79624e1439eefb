# @package _global_
# QPriv-VL's FORA result. Give `pruning.checkpoint`, `dataset` and `dataset.root`.

defaults:
  - override /task: attack
  - override /attack: fora
  - override /plant: code
  - _self_

vqa_split: official
dataset:
  limit: ${sized:100,null}
attack:
  steps: ${sized:200,2000}
  tune: true
paradigm:
  clients: ${sized:1,5}
  per_client: true
schedule:
  rounds: ${sized:1,20}
  steps: ${sized:20,50}
  batch_size: ${sized:2,16}
  accumulation: ${sized:1,2}
  learning_rate: ${sized:1.0e-3,1.0e-4}

summary:
  title: "QPriv-VL: the paper's FORA result"
  note: Where works_undefended is 0, the attack fails with no defence too, so there is no conclusion about any.
  metrics: [digit_accuracy, recovered, likeness, likeness_baseline, psnr, psnr_baseline, psnr_untrained, works, works_undefended]
  x: pruning
  data: vqa_rad
  pruner: true
  reason: >-
    The paper gives no baseline, so its drop of 2 dB may lie wholly below the mean image. Our substitute starts from
    the public model. Each cell tunes a victim of its own.
  paper:
    - {label: "PSNR, no pruning", metric: psnr, value: "14.39", where: {pruning: none, attack.prune_in_training: "false"}}
    - {label: "PSNR, DTP only at inference", metric: psnr, value: "12.42", where: {pruning: dtp, attack.prune_in_training: "false"}}
    - {label: "PSNR, DTP in training too", metric: psnr, value: "12.34", where: {pruning: dtp, attack.prune_in_training: "true"}}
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
