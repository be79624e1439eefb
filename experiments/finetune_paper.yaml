# @package _global_
# QPriv-VL's model, schedule and parties, for a GPU. Give `dataset` and `dataset.root`.

defaults:
  - override /task: finetune
  - override /vlm: llava
  - override /paradigm: split
  - override /schedule: paper
  - _self_

vqa_split: official
vlm:
  dtype: bfloat16
task:
  round_questions: 256
