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

# A folder of public images, on which a codec, a denoiser or your own stage is fitted. `null` takes the built-in
# photographs.
public_images: null

task:
  _target_: bodhi_exp.tasks.prune.prune
  # Further policies to compare at the same number of tokens. Add one with `+pruning@task.peers.NAME=cdpruner`.
  peers: {}
  # Further shares of the tokens to keep, for the plot of accuracy against tokens.
  budgets: []
  # The trained pruner whose head scores each token's sensitivity. `null` takes the policy's own, or else a peer's.
  sensitivity_checkpoint: null
  # Also report the accuracy on this many of the most sensitive images.
  sensitive_images: 0
  # Also ask each image another image's question, a senseless one, and one with a false premise.
  off_topic: false
  # If the policy reads the question, also run it with another image's question, as a control.
  shuffled_question: true
  # The server filters the mechanism's noise out, with statistics from `public_images`.
  denoise: false
  # Questions that are answered together.
  batch_size: 32
  # How many questions are timed step by step, with no cache.
  timed_questions: 2
  # How many images the report shows with their kept tokens.
  examples: 3
