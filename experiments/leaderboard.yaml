# @package _global_
# Every built-in defence against a planted code. It tunes on 20 images of VQAv2, and scores 80 others. Give
# `dataset.root` and `pruning.checkpoint`.

defaults:
  - frontier_secrets
  - /pruning@task.defences.uniform.pruning: uniform
  - /pruning@task.defences.mmtok.pruning: mmtok
  - /codec@task.defences.int8.codec: int8
  - /codec@task.defences.int4.codec: int4
  - /codec@task.defences.int3.codec: int3
  - /codec@task.defences.pca.codec: pca
  - /redaction@task.defences.downscale.redaction: downscale
  - /redaction@task.defences.detector.redaction: detector
  - /redaction@task.defences.detector_and_ocr.redaction: detector_and_ocr
  - /redaction@task.defences.secret_blanked.redaction: annotations
  - _self_

dataset:
  split: train  # the pruner's rule and the recommended preset were chosen on the test split
  limit: ${sized:100,null}

task:
  tuning_share: 0.2

  attacks:
    inversion: null  # it redraws nothing from SmolVLM's tokens, even with no defence

  defences:
    uniform: &plain {_target_: bodhi_exp.attacks.defences.Defence}
    mmtok: *plain
    fixed:
      <<: *plain
      pruning: {_target_: bodhi_exp.pruning.dtp.Fixed, _partial_: true}
    laplace:
      <<: *plain
      mechanism: {_target_: bodhi_exp.mechanisms.noise.Noise, family: laplace, scale: 1.0}
      noise: [2]
      denoise: true
    int8: *plain
    int4: *plain
    int3: *plain
    pca: *plain
    downscale: *plain
    detector: {<<: *plain, redaction: {concepts: [person]}}
    detector_and_ocr: {<<: *plain, redaction: {first: {concepts: [person]}}}
    secret_blanked: *plain
