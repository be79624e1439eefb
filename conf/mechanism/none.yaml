_target_: bodhi_exp.mechanisms.noise.NoNoise
family: laplace  # what it claims to be
