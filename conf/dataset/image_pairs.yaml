# Clean pictures, and the copies that your own pipeline perturbed.

_target_: bodhi_exp.data.image_pairs.ImagePairs
root: ???
observed: ???
# A folder of pictures that mark where noise is declared. `null` is everywhere.
masks: null
# The value, or `[red, green, blue]`, of a mask's unmarked pixels, if it is not 0.
mask_background: null
value_range: null
limit: null
folds: 1
fold: 0
skip_unreadable: false
max_pixels: 80000000
