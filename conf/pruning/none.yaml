_target_: bodhi_exp.pruning.baselines.KeepAll
