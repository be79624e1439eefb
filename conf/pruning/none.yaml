# Keeps every token.

_target_: bodhi_exp.pruning.baselines.KeepAll

# +min_tokens, +stage, +keep_positions: They do not change what is sent.
