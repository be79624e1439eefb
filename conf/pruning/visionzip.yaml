_target_: bodhi_exp.pruning.peers.VisionZip
ratio: 0.6  # the share of tokens that is dropped
min_tokens: 16
stage: after  # merged tokens leave nothing to blank
keep_positions: true
adapted: true  # null runs it as published where the model allows, which vlm=llava does
