# Independent noise on every value, after any clip.

_target_: bodhi_exp.mechanisms.noise.Noise
# The distribution that the mechanism claims to draw from.
family: laplace
# epsilon, c, scale, clip_norm, clip_scope, delta, calibration, adjacency: They follow the top-level settings. Set
# one here to apply other noise than is declared.
epsilon: ${epsilon}
c: ${c}
scale: ${scale}
clip_norm: ${clip_norm}
delta: ${delta}
calibration: ${calibration}
adjacency: ${adjacency}
clip_scope: ${clip_scope}
