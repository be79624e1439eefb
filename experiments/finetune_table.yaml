# @package _global_
# Each paradigm of fine-tuning against each pruning policy. Give `pruning.checkpoint`, `dataset` and `dataset.root`.
# For the control, add `paradigm=centralized task.shuffle_images=true`.

defaults:
  - override /task: finetune
  - _self_

vqa_split: official
vlm:
  instruction: ""  # the bare question; with its usual instruction SmolVLM has next to nothing to learn on VQA-RAD
schedule:
  rounds: ${sized:3,20}
  steps: ${sized:10,50}
  batch_size: ${sized:4,16}
  accumulation: ${sized:1,2}
lora:
  dropout: ${sized:0.0,0.05}
task:
  round_questions: ${sized:0,256}
  test_loss: ${sized:false,true}

summary:
  title: "QPriv-VL: paradigm against policy"
  note: accuracy_low and accuracy_high are the 95% interval over held-out images.
  metrics: [accuracy, accuracy_before, tokens, bytes_up, accuracy_low, accuracy_high, seconds]
  x: paradigm
  data: vqa_rad
  pruner: true
  reason: >-
    The paper tunes LLaVA-1.5-7B on 32,000 examples, scores by substring, and lets test images into training. We hold
    images out and score by exact match or word recall. SmolVLM has 64 tokens to LLaVA's 576, and has probably been trained on VQA-RAD:
    what it learns here is mostly to answer briefly.
  paper:
    - {label: "Accuracy with DTP", metric: accuracy, value: "0.527 to 0.566", where: {pruning: dtp}}
    - {label: "Accuracy with no pruning", metric: accuracy, value: "a few points higher", where: {pruning: none}}
    - {label: "Tokens with DTP", metric: tokens, value: "about 221 of 576", where: {pruning: dtp}}

hydra:
  mode: MULTIRUN
  sweeper:
    params:
      vlm: ${sized:smolvlm,llava}
      pruning: none,fixed,dtp
      paradigm: centralized,federated,split,u_shaped
      paradigm.clients: ${sized:2,5}
