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

public_images: null  # a folder on which a codec, a denoiser or your own stage is fitted; null is the built-in photographs

task:
  _target_: bodhi_exp.tasks.finetune.finetune
  channel: processes  # or in_process, which starts faster and gives the same numbers
  noise_at: tokens  # the visual tokens before the decoder; or cut, for every position there
  denoise: false  # the server filters the mechanism's noise out, with statistics from public_images
  record: false  # keep what the server saw, and apart from it each client's values before the noise
  resume: null  # an earlier run's folder; the same hydra.run.dir resumes by itself
  shuffle_images: false  # the control: train each question on another image
  round_questions: 32  # how many held-out questions are scored after every round
  test_loss: true  # also measure the loss on the held-out answers, which doubles the time of scoring
  batch_size: 32  # questions that are scored together; training uses schedule.batch_size
  timeout: 3600  # seconds that a party waits for a message
