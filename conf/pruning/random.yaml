# Keeps a random set, which is drawn once for each image.

_target_: bodhi_exp.pruning.baselines.Random
ratio: 0.6
min_tokens: 16
stage: after
keep_positions: true
