# No noise.

_target_: bodhi_exp.mechanisms.noise.NoNoise
family: laplace
