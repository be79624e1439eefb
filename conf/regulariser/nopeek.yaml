_target_: bodhi_exp.training.regularisers.NoPeek
weight: 0.5  # the weight of the distance correlation between images and activations, beside the answer's loss
