_target_: bodhi_exp.assessors.baselines.MomentReg
