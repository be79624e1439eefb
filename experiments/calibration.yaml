# @package _global_
# How often the audit raises a false alarm, or catches a fault.

defaults:
  - override /task: calibration
  - _self_

replicates: ${sized:39,99}  # 39 is the fewest with which a two-sided p-value reaches 0.05
task:
  trials: ${sized:200,1000}
