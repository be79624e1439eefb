# @package _global_
defaults:
  - override /assessor: all

task:
  _target_: bodhi_exp.tasks.calibration.calibration
  # Independent trials on each kind of features. They use Laplace and Gaussian noise in turn.
  trials: 200
  # The noise's standard deviation over that of the clipped features.
  noise_to_feature: 1.0
  settings:
    _target_: bodhi_exp.assessors.auditor.AuditSettings
    # task.settings.alpha, task.settings.replicates: The task's copies of the top-level settings.
    alpha: ${alpha}
    replicates: ${replicates}

# +task.settings.max_vectors, +task.settings.precision, +task.settings.grid, +task.settings.tolerance,
# +task.settings.shortfall: As in `task=audit`, but they do not follow the top-level settings.
