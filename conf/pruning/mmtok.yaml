_target_: bodhi_exp.pruning.peers.MmTok
ratio: 0.6  # the share of tokens that is dropped
min_tokens: 16
stage: after  # drop tokens after the vision encoder; before also paints their pixels grey and encodes again
keep_positions: true
