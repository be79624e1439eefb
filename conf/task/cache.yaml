# @package _global_
task:
  _target_: bodhi_exp.app.housekeeping.cache
  # Empty the cache.
  clear: false

hydra:
  run:
    dir: ${workdir}  # on a full disk no folder can be made, so the report's is made afterwards
