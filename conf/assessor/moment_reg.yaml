# As in noise_mle.

_target_: bodhi_exp.assessors.baselines.MomentReg
