_target_: bodhi_exp.tasks.audit_mechanism.audit_mechanism
# The shape of one input.
shape: [64]
# How many outputs are drawn for each input of a pair.
trials: 20000
# Also declare a Gaussian trade-off curve, with this ratio of sensitivity to sigma. With `null`, built-in Gaussian
# noise declares the curve that `epsilon` and `delta` imply.
mu: null
