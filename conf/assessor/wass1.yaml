# As in chi_square.

_target_: bodhi_exp.assessors.baselines.Wasserstein
