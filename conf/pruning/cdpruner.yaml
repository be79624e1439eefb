_target_: bodhi_exp.pruning.peers.CdPruner
ratio: 0.6  # the share of tokens that is dropped
min_tokens: 16
stage: after  # the vision encoder; or before, which blanks the dropped regions
keep_positions: true
text_encoder: null  # for the published rule with vlm=llava: openai/clip-vit-large-patch14-336
adapted: null  # true unless text_encoder is given
