_target_: bodhi_exp.pruning.peers.VisionZip
ratio: 0.6  # the share of tokens that is dropped
min_tokens: 16
stage: after  # the only choice, since the dropped tokens are merged into those that are sent
keep_positions: true
adapted: null  # true is our adaptation to any VLM, false the published rule; null is false only with vlm=llava
