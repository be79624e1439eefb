# VisionZip: keeps the tokens that the vision encoder attends to most, and merges the rest into a few, which make up
# 16% of those sent.

_target_: bodhi_exp.pruning.peers.VisionZip
ratio: 0.6
min_tokens: 16
stage: after
keep_positions: true
adapted: null
