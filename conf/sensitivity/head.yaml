# The sensitivity head of a pruner from task=train_dtp.
_target_: bodhi_exp.pruning.head_scores.TrainedHead
checkpoint: ???
device: ${device}
