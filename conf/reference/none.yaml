# No noise is declared, so any change is flagged.

_target_: bodhi_exp.mechanisms.noise.NoNoise

# +family: It has no effect.
