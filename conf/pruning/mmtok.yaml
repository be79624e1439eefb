# MMTok: keeps the tokens that best cover the question's words and the other tokens. Its authors first drop the
# question's stop words, and we do not.

_target_: bodhi_exp.pruning.peers.MmTok
ratio: 0.6
min_tokens: 16
stage: after
keep_positions: true
