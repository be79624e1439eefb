# @package _global_
# A pruner that was trained on VQAv2, used unchanged on VQA-RAD. Give `pruning.checkpoint`, and VQA-RAD's folder as
# `dataset.root`.

defaults:
  - override /task: prune
  - override /pruning: dtp
  - override /dataset: vqa_rad
  - _self_

dataset:
  split: all
  limit: ${sized:60,null}
