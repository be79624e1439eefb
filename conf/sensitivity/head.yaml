# From the sensitivity head of a trained pruner.

_target_: bodhi_exp.pruning.head_scores.TrainedHead
# A folder that `task=train_dtp` made.
checkpoint: ???
# Where the head and its encoder run.
device: ${device}
