# FastV: drops the least attended tokens once, inside the decoder.

_target_: bodhi_exp.pruning.inside.FastV
# The drop comes after this many decoder layers.
layer: 2
ratio: 0.5
# In place of `ratio`: the share of the tokens that a decoder layer gets on average.
budget: null
keep_positions: true

# +min_tokens, +stage: Any other value is refused.
