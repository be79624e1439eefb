# DTP, which predicts for each question how many tokens to keep, and which.

_target_: bodhi_exp.pruning.dtp.Dtp
# The share of the tokens that is **kept**, on average over the training questions. `null` leaves it to the
# predictor.
budget: 0.4
# A folder that `task=train_dtp` made.
checkpoint: ???
# alpha, beta: Tokens are ranked by `alpha` times their utility for the question, less `beta` times their
# sensitivity.
alpha: 1.0
beta: 1.0
# The weight of a bonus for what a token adds to those already kept. 0 keeps the top of the ranking.
diversity: 0.5
# What the bonus of `diversity` is for: how much more of the useful tokens is `explained`, or the `volume` that the
# kept tokens span.
bonus: explained
# text_encoder, patch_encoder: Where the checkpoint's two encoders are now, if they have moved.
text_encoder: null
patch_encoder: null
# Never keep fewer.
min_tokens: 16
# `after` drops tokens after the vision encoder, which has mixed their content into the others. `before` also paints
# their pixels grey and encodes the image again. `visionzip` takes only `after`.
stage: after
# Leave the kept tokens at their positions, which tells the server which were dropped. `false` renumbers them.
keep_positions: true
