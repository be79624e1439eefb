# @package _global_
defaults:
  - override /task: calibration
  - _self_

replicates: ${sized:39,99}  # 39 is the fewest with which a two-sided p-value reaches 0.05
task:
  trials: ${sized:200,1000}
