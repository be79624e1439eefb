# DivPrune: keeps tokens that are far from each other by cosine.

_target_: bodhi_exp.pruning.peers.DivPrune
# The share of the tokens that is **dropped**. Inside the decoder, the share that each drop removes of those that
# reach it, so that 1 withdraws them all.
ratio: 0.6
min_tokens: 16
stage: after
keep_positions: true
