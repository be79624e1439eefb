# PyramidDrop: drops them in several steps, inside the decoder.

_target_: bodhi_exp.pruning.inside.PyramidDrop
# A drop comes after each of these numbers of layers. `null` is each quarter of the depth.
layers: null
ratio: 0.5
# As in fastv.
budget: null
keep_positions: false

# +min_tokens, +stage: As in fastv.
