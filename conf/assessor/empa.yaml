# EMPA, with a p-value from simulations of the declared noise.

_target_: bodhi_exp.assessors.empa.Empa
# The number of components in a mixture.
components: ${K}
# The width to which every layer is projected before the fit. `null` fits the raw features.
common_dim: 16
# Each component's covariance: `diagonal` or `full`. `full` needs a `common_dim` of 64 or less.
covariance: diagonal
# The most iterations of a fit.
max_iter: 100
# A fit stops when its log-likelihood changes by less than this share.
tol: 1.0e-5
