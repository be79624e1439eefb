_target_: bodhi_exp.pruning.dtp.Dtp
budget: 0.4  # the share of tokens to keep on average; null leaves it to the predictor
checkpoint: ???  # a folder made by task=train_dtp
alpha: 1.0  # the weight of a token's utility for the question
beta: 1.0  # the weight of a token's sensitivity, which counts against it
diversity: 0.5  # the weight of a bonus for what a token adds to those already kept; 0 keeps the top of the ranking
bonus: explained  # for how much more of the useful tokens it explains; or volume, for how far it lies from those kept
text_encoder: null  # where the checkpoint's encoders are now, if they have moved
patch_encoder: null
min_tokens: 16
stage: after  # drop tokens after the vision encoder; before also paints their pixels grey and encodes again
keep_positions: true
