_target_: bodhi_exp.training.paradigms.Centralized
