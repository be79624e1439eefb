# @package _global_
# Prune, add noise, or both? It runs the defences and the attacks of `task=frontier` on up to 128 images. Give
# `pruning.checkpoint`, or `sensitivity_data.root` to train a pruner first.

defaults:
  - override /task: frontier
  - _self_

dataset:
  limit: ${sized:128,null}
