# @package _global_
# Prune, add noise, or both? The defences and the attacks are listed in conf/task/frontier.yaml.
defaults:
  - override /task: frontier
  - _self_

dataset:
  limit: ${sized:128,null}
