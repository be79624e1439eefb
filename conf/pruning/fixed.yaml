# DTP's ranking, with the same number of tokens for every question.

_target_: bodhi_exp.pruning.dtp.Fixed
ratio: 0.6
checkpoint: ???
alpha: 1.0
beta: 1.0
diversity: 0.5
bonus: explained
# As in dtp.
text_encoder: null
patch_encoder: null
min_tokens: 16
stage: after
keep_positions: true
