# The family that the mechanism claims, or Laplace if it claims none.

_target_: bodhi_exp.mechanisms.noise.Noise
family: ${oc.select:mechanism.family,laplace}
# epsilon, c, scale, clip_norm, clip_scope, delta, calibration, adjacency: They follow the top-level settings. Set
# one here to declare other noise than is applied.
epsilon: ${epsilon}
c: ${c}
scale: ${scale}
clip_norm: ${clip_norm}
delta: ${delta}
calibration: ${calibration}
adjacency: ${adjacency}
clip_scope: ${clip_scope}
