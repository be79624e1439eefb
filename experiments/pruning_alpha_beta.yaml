# @package _global_
# Utility against privacy, over DTP's alpha and beta (QPriv-VL's Figure 10). Give `pruning.checkpoint`, `dataset` and
# `dataset.root`.

defaults:
  - override /task: prune
  - override /pruning: dtp
  - _self_

vqa_split: official
dataset:
  limit: ${sized:400,null}
task:
  timed_questions: 0

summary:
  title: Utility against privacy
  note: With alpha and beta both 0, diversity alone chooses the tokens.
  x: pruning.beta
  metrics: [accuracy, retained, annotated_kept_fraction, sensitivity_exclusion_ratio, tokens]

hydra:
  mode: MULTIRUN
  sweeper:
    params:
      pruning.alpha: 0,1
      pruning.beta: ${sized:'0,0.5,1','0,0.25,0.5,1,2,4'}
