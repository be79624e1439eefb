# @package _global_
defaults:
  - /vlm: null  # choose one to cache its visual tokens; a data set of questions takes smolvlm
  - /plant: none
  - /redaction: none

task:
  _target_: bodhi_exp.tasks.extract.extract
  # Store one layer of the backbone, for `task=attack`: its name, `middle` or `last`. `null` stores all layers, for
  # the audit.
  layer: null
  # Divide the images into this many parts, for as many jobs.
  shards: 1
  # The part that this run encodes, counted from 0.
  shard: 0
  # Images in a batch, for a VLM or for one layer.
  batch_size: 8
