# A distance between clean and noised values: chi-square, Kullback-Leibler divergence, maximum mean discrepancy,
# root mean square error or Wasserstein-1.

_target_: bodhi_exp.assessors.baselines.ChiSquare
