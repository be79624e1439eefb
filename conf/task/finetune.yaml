# @package _global_
defaults:
  - /vlm: smolvlm
  - /plant: none
  - /redaction: none
  - /pruning: none
  - /codec: none
  - /noise_regions: none  # confines the mechanism to the tokens under the boxes that it finds
  - /regulariser: none
  - /paradigm: centralized
  - /schedule: small
  - /lora: paper
  - override /dataset: vqa_sample
  - override /mechanism: none

# As in `task=prune`. `regulariser=ressfl` also pretrains on them.
public_images: null

task:
  _target_: bodhi_exp.tasks.finetune.finetune
  # `processes` gives the server and each client a process. `in_process` starts faster, and gives the same numbers.
  channel: processes
  # Where the mechanism acts: on the visual `tokens` before the decoder, or on every position at the `cut`.
  noise_at: tokens
  # As in `task=prune`.
  denoise: false
  # Save what the server received and, apart from it, each client's values before and after the noise.
  record: false
  # An earlier run's folder to continue from. A run in the same `hydra.run.dir` resumes by itself.
  resume: null
  # A control: train each question on a wrong image.
  shuffle_images: false
  # How many held-out questions are scored for each round's accuracy. 0 scores none.
  round_questions: 32
  # Also measure the loss on the held-out answers, which doubles the time of scoring.
  test_loss: true
  # Questions that are scored together. Training uses `schedule.batch_size`.
  batch_size: 32
  # The seconds that a party's process waits for a message.
  timeout: 3600
