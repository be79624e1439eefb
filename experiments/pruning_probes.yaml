# @package _global_
# DTP on off-topic questions and on the most sensitive images (QPriv-VL's Table V). Give `pruning.checkpoint`,
# `dataset` and `dataset.root`.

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
