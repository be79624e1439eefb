# Keeps an even lattice.

_target_: bodhi_exp.pruning.baselines.Uniform
ratio: 0.6
min_tokens: 16
stage: after
keep_positions: true
