_target_: bodhi_exp.mechanisms.noise.NoNoise
family: laplace  # the noise that it claims to add
