# @package _global_
defaults:
  - /vlm: smolvlm
  - /plant: none
  - /redaction: none
  - /pruning: divprune
  - /codec: none
  - /noise_regions: none  # confines the mechanism to the tokens under the boxes that it finds
  - override /dataset: vqa_sample
  - override /mechanism: none

public_images: null  # a folder on which a codec, a denoiser or your own stage is fitted; null is the built-in photographs

task:
  _target_: bodhi_exp.tasks.prune.prune
  peers: {}  # compared at the same token count; add one with +pruning@task.peers.NAME=cdpruner
  budgets: []  # further shares of the tokens to keep, for the plot of accuracy against tokens
  sensitivity_checkpoint: null  # the trained pruner whose head scores each token's sensitivity; null is the policy's own
  sensitive_images: 0  # also report on this many of the most sensitive images
  off_topic: false  # also ask three off-topic questions of each image
  shuffled_question: true  # if the policy reads the question, also show it another image's
  denoise: false  # the server filters the mechanism's noise out, with statistics from public_images
  batch_size: 32
  timed_questions: 2  # how many are timed step by step, with no cache
  examples: 3  # images in the report
