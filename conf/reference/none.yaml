_target_: bodhi_exp.mechanisms.noise.NoNoise
