# CDPruner: keeps tokens that are diverse and relevant to the question.

_target_: bodhi_exp.pruning.peers.CdPruner
ratio: 0.6
min_tokens: 16
stage: after
keep_positions: true
# The CLIP that LLaVA's vision encoder came from, such as `openai/clip-vit-large-patch14-336`. The published rule
# needs it.
text_encoder: null
# `false` runs the published rule, which needs LLaVA. `true` runs our adaptation, which serves any VLM. `null` runs
# the published rule where it can.
adapted: null
