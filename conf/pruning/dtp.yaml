_target_: bodhi_exp.pruning.dtp.Dtp
budget: 0.4  # the share of tokens to keep on average; null leaves it to the predictor
checkpoint: ???  # a folder made by task=train_dtp
alpha: 1.0  # the weight of utility
beta: 1.0  # the weight of sensitivity
diversity: 0.5  # 0 is plain top-k
text_encoder: null  # where the checkpoint's encoders are now, if they have moved
patch_encoder: null
min_tokens: 16
stage: after  # the vision encoder; or before, which blanks the dropped regions
keep_positions: true
