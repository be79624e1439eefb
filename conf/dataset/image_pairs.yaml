_target_: bodhi_exp.data.image_pairs.ImagePairs
root: ???      # the clean pictures
observed: ???  # the perturbed ones, under the same names
masks: null    # bright where noise is declared; null means everywhere
limit: null
folds: 1
fold: 0
skip_unreadable: false
max_pixels: 80000000
