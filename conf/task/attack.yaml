# @package _global_
defaults:
  - /vlm: smolvlm
  - /plant: none
  - /redaction: none
  - /pruning: none
  - /codec: none
  - /noise_regions: none  # confines the mechanism to the tokens under the boxes that it finds
  - /paradigm: centralized  # unless the attack needs another
  - /schedule: small  # training settings, for the attacks that train the victim
  - /lora: paper
  - /attack: reidentify
  - override /backbone: auto  # choose one to attack it in place of the vlm
  - override /dataset: vqa_sample
  - override /mechanism: none

public_images: null  # a folder on which a codec, a denoiser or your own stage is fitted; null is the built-in photographs
adapter: null  # the victim's adapter: a run of task=finetune, or a peft folder
recording: null  # a run of task=finetune task.record=true: attack what its server really saw
worse_than: null  # an earlier run of the same attack: exit with status 1 if it now scores higher, beyond chance

task:
  _target_: bodhi_exp.tasks.attack.attack
  noise_at: tokens  # the mechanism acts on the visual tokens; or cut, for every position there
  denoise: false  # the server filters the mechanism's noise out, with statistics from public_images
  folds: 2  # each fold's images are the victims in turn, and the others are public
  queries: 1  # how often each image is sent, with another question and fresh noise; the attacker joins the messages
