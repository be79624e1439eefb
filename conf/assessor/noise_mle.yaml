# An estimate of epsilon: by maximum likelihood, or by regression on the noised values' moments.

_target_: bodhi_exp.assessors.baselines.NoiseMle
