# @package _global_
# What does a codec cost, and what does it hide? Give `public_images` for better statistics than the built-in ones.

defaults:
  - /codec@task.defences.int8.codec: int8
  - /codec@task.defences.int4.codec: int4
  - /codec@task.defences.int2.codec: int2
  - /codec@task.defences.pca.codec: pca
  - override /task: frontier
  - _self_

dataset:
  limit: ${sized:128,null}

task:
  defences:
    int8: {_target_: bodhi_exp.attacks.defences.Defence}
    int4: {_target_: bodhi_exp.attacks.defences.Defence}
    int2: {_target_: bodhi_exp.attacks.defences.Defence}
    pca: {_target_: bodhi_exp.attacks.defences.Defence}
    random: null
    fixed: null
    divprune: null
    dtp: null
    dtp_blanked: null
    noise: null
    dtp_noise: null
