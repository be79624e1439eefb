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

# As in `task=prune`. `attack=readout` also plants its practice codes in them.
public_images: null
# The victim's adapter: the folder of a `task=finetune` run, or one that the peft library saved.
adapter: null
# The folder of a run with `task.record=true`. The attack reads what that run's server received, and the run decides
# `paradigm`.
recording: null
# The folder of an earlier run of the same attack. The command exits with status 1 if
# [it now scores higher beyond chance](docs/gate.md).
worse_than: null

task:
  _target_: bodhi_exp.tasks.attack.attack
  # task.noise_at, task.denoise: As in `task=finetune`.
  noise_at: tokens
  denoise: false
  # The images are divided into this many folds. Each is the victims in turn, and the others are the attacker's
  # public images.
  folds: 2
  # How often each image is sent, with fresh noise and, for an attack on features, another question. The attacker
  # combines the messages.
  queries: 1
