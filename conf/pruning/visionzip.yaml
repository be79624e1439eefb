_target_: bodhi_exp.pruning.peers.VisionZip
ratio: 0.6  # the share of tokens that is dropped
min_tokens: 16
stage: after  # merged tokens leave nothing to blank
keep_positions: true
adapted: null  # as published with vlm=llava, and adapted otherwise; or true, or false
