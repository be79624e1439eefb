# @package _global_
# Off-topic questions, the sensitive subset and the exclusion ratio (the paper's Table V).
# Give pruning.checkpoint, dataset and dataset.root.
defaults:
  - override /task: prune
  - override /pruning: dtp
  - _self_

vqa_split: official
dataset:
  limit: ${sized:80,null}
task:
  off_topic: true
  sensitive_images: ${sized:20,100}
