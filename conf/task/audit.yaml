_target_: bodhi_exp.tasks.audit.audit
# Also report whether EMPA would flag the same noise if it were multiplied by this factor.
probe_factor: null
# Set the noise's standard deviation to this multiple of the sensitive features' own, in place of `epsilon` and
# `scale`.
noise_to_feature: null
# With noise on pixels, how many images the declared noise is simulated on.
pixel_images: 8
# Add charts of the features before and after the noise, after the paper's Figures 9 and 10.
feature_plots: false
# Also attack the audited features, and measure what they are still good for. It needs four images or more, and
# built-in, independent noise of one scale on the features.
tradeoff: false
# With `task.tradeoff`, an effort at which the reconstructions are also judged and shown, and an eye chart is read.
tradeoff_effort: null
threshold:
  _target_: bodhi_exp.grouping.threshold.Threshold
  # settings.alpha, settings.replicates, settings.max_vectors, settings.precision, settings.grid,
  # settings.tolerance, threshold.tau: The task's copies of the top-level settings.
  tau: ${tau}
  # The task's copy of `threshold`.
  scope: ${threshold}
settings:
  _target_: bodhi_exp.assessors.auditor.AuditSettings
  alpha: ${alpha}
  replicates: ${replicates}
  max_vectors: ${max_vectors}
  precision: ${precision}
  grid: ${grid}
  tolerance: ${tolerance}
  # Also find the smallest share of missing noise that EMPA flags.
  shortfall: false
