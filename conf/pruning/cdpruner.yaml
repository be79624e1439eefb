_target_: bodhi_exp.pruning.peers.CdPruner
ratio: 0.6  # the share of tokens that is dropped
min_tokens: 16
stage: after  # drop tokens after the vision encoder; before also paints their pixels grey and encodes again
keep_positions: true
text_encoder: null  # for the published rule with vlm=llava: openai/clip-vit-large-patch14-336
adapted: null  # true is our adaptation to any VLM, false the published rule; null is true unless text_encoder is given
