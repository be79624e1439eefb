# @package _global_
defaults:
  - /vlm: null  # choose one to cache its visual tokens; a data set of questions takes smolvlm
  - /plant: none
  - /redaction: none

task:
  _target_: bodhi_exp.tasks.extract.extract
  layer: null  # cache this one layer of the backbone (a name, middle or last) for task=attack, not all for the audit
  shards: 1  # divide the images into this many parts, for as many GPUs or jobs
  shard: 0  # the part that this run encodes; -m task.shards=4 'task.shard=range(4)' encodes all
  batch_size: 8  # for a vlm or one layer
