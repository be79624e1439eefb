# NoPeek: the distance correlation between a batch's images and their activations.

_target_: bodhi_exp.training.regularisers.NoPeek
weight: 0.5
