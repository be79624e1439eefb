# @package _global_
# Which defence hides a planted code and keeps the model useful? It tunes on 64 images of VQAv2, and scores 64 others.
# Give `dataset.root`, and `pruning.checkpoint` or `sensitivity_data.root`.

defaults:
  - /pruning@task.defences.random.pruning: random
  - /pruning@task.defences.divprune.pruning: divprune
  - /pruning@task.defences.cdpruner.pruning: cdpruner
  - /pruning@task.defences.visionzip.pruning: visionzip
  - /pruning@task.defences.secret_tokens_dropped.pruning: annotations
  - /codec@task.defences.int2.codec: int2
  - /redaction@task.defences.secret_tokens_noised.noise_regions: annotations
  - /codec@task.defences.bottleneck.codec: bottleneck
  - /redaction@task.defences.ocr.redaction: ocr
  - /redaction@task.defences.recommended.redaction: ocr
  - /pruning@task.defences.recommended.pruning: divprune
  - /codec@task.defences.recommended.codec: int2
  - /pruning@task.defences.split_pyramiddrop.pruning: pyramiddrop
  - /pruning@task.defences.split_fastv.pruning: fastv
  - /pruning@task.defences.split_withdrawal.pruning: fastv
  - /regulariser@task.defences.split_nopeek.regulariser: nopeek
  - /regulariser@task.defences.split_ressfl.regulariser: ressfl
  - /codec@task.defences.split_ressfl.codec: pca
  - override /task: frontier
  - override /dataset: vqav2
  - override /plant: code
  - _self_

dataset:
  limit: ${sized:128,null}

task:
  questions_per_image: null

  attacks:
    reidentify: {regions: false}
    attribute: null
    readout:
      _target_: bodhi_exp.attacks.readout.Readout
      practice: ${sized:128,512}

  defences:
    random: {keep: [0.4]}
    divprune: {keep: [0.4]}
    dtp: {keep: [0.4]}
    noise: {noise: [2, 8], denoise: true}
    fixed: null
    dtp_blanked: null
    dtp_noise: null
    cdpruner: &plain {_target_: bodhi_exp.attacks.defences.Defence}
    visionzip: *plain
    secret_tokens_dropped: *plain
    secret_tokens_noised: {<<: *plain, noise: [8], denoise: true}
    int2: *plain
    bottleneck: {<<: *plain, tune: true}
    ocr: *plain
    recommended: {<<: *plain, pruning: {ratio: 0.16}}
    split: &split
      <<: *plain
      paradigm: {_target_: bodhi_exp.training.paradigms.Split, clients: 1}
    split_pyramiddrop: *split
    split_fastv: *split
    split_withdrawal:
      <<: *plain
      paradigm: {_target_: bodhi_exp.training.paradigms.Split, clients: 1, cut: 26}
      pruning: {layer: 26, ratio: 1}
    split_tuned: {<<: *split, tune: true}
    split_nopeek: *split
    split_ressfl: {<<: *split, codec: {trainable: true}}
