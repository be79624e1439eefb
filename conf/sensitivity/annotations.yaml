# The share of each patch that the data set's annotations cover.

_target_: bodhi_exp.sensitivity.annotations.Annotations
