_target_: bodhi_exp.data.image_pairs.ImagePairs
root: ???      # the clean pictures
observed: ???  # the perturbed ones, under the same names
masks: null    # marked where noise is declared; null means everywhere
mask_background: null  # the value or [red, green, blue] of unmarked pixels, if it is not 0
value_range: null  # black and white in pictures of more than 8 bits, such as [0, 4095]
limit: null
folds: 1
fold: 0
skip_unreadable: false
max_pixels: 80000000
