_target_: bodhi_exp.training.regularisers.NoPeek
weight: 0.5  # of the distance correlation, beside the answer's loss
