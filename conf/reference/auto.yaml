# The family that the mechanism claims to be.
_target_: bodhi_exp.mechanisms.noise.Noise
family: ${oc.select:mechanism.family,laplace}
epsilon: ${epsilon}
c: ${c}
scale: ${scale}
clip_norm: ${clip_norm}
delta: ${delta}
calibration: ${calibration}
adjacency: ${adjacency}
clip_scope: ${clip_scope}
