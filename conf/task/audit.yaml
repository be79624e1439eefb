_target_: bodhi_exp.tasks.audit.audit
probe_factor: null    # also report whether EMPA would see noise of this multiple of the scale
noise_to_feature: null  # set the noise's standard deviation to this multiple of the sensitive features' own
pixel_images: 8       # with noise on pixels, on how many images the declared noise is simulated
feature_plots: false  # add the paper's Figures 9 and 10
tradeoff: false       # also attack the audited features, and probe what they are still good for
tradeoff_effort: null # quick, standard or thorough: with tradeoff, also judge the pictures and read an eye chart
threshold:
  _target_: bodhi_exp.grouping.threshold.Threshold
  tau: ${tau}
  scope: ${threshold}
settings:
  _target_: bodhi_exp.assessors.auditor.AuditSettings
  alpha: ${alpha}
  replicates: ${replicates}
  max_vectors: ${max_vectors}
  precision: ${precision}
  grid: ${grid}
  tolerance: ${tolerance}
  shortfall: false    # also find the smallest shortfall of scale that EMPA flags
