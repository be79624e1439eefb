# @package _global_
# Re-identification against 1, 4 and 16 queries. The noise's scales suit SmolVLM, whose tokens have a spread of 4.

defaults:
  - override /task: attack
  - override /mechanism: gaussian
  - _self_

dataset:
  limit: ${sized:64,null}

summary:
  title: "Leakage against the number of queries"
  note: Each query sends the same image with fresh noise, and the attacker averages the messages.
  metrics: [top1, top1_baseline, works]
  x: task.queries

hydra:
  mode: MULTIRUN
  sweeper:
    params:
      scale: 64,128,256
      task.queries: 1,4,16
