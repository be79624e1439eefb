# @package _global_
# QPriv-VL's fixed ratios, selected as its code does. Give `pruning.checkpoint`, `dataset` and `dataset.root`. For its
# adaptive ratio, run `task=prune pruning=paper`.

defaults:
  - override /task: prune
  - override /pruning: fixed
  - _self_

vqa_split: official
pruning:
  beta: 0.0
  diversity: 0.0
  keep_positions: false
dataset:
  limit: ${sized:80,null}

summary:
  title: The paper's fixed ratios
  x: pruning.ratio
  metrics: [accuracy, accuracy_random, accuracy_question_only, tokens]
  data: vqav2
  pruner: true
  reason: >-
    Our source gives no figures for these ratios.

hydra:
  mode: MULTIRUN
  sweeper:
    params:
      vlm: ${sized:smolvlm,llava}
      pruning.ratio: 0.3,0.5,0.7,0.9
