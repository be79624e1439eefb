_target_: bodhi_exp.pruning.baselines.Uniform
ratio: 0.6  # the share of tokens that is dropped
min_tokens: 16
stage: after  # the vision encoder; or before, which blanks the dropped regions
keep_positions: true
