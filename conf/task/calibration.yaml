# @package _global_
defaults:
  - override /assessor: all

task:
  _target_: bodhi_exp.tasks.calibration.calibration
  trials: 200
  noise_to_feature: 1.0
  settings:
    _target_: bodhi_exp.assessors.auditor.AuditSettings
    alpha: ${alpha}
    replicates: ${replicates}
