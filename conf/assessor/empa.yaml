_target_: bodhi_exp.assessors.empa.Empa
components: ${K}
common_dim: 16  # the width to which each layer is projected; null fits the raw features
covariance: diagonal  # or full
max_iter: 100
tol: 1.0e-5
