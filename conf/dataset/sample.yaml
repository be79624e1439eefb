# Eight photographs that come with scikit-image. The two people in them have rough, model-labelled outlines.

_target_: bodhi_exp.data.sample.Sample
limit: null
folds: 1
fold: 0
skip_unreadable: false
max_pixels: 80000000

# +value_range: The built-in photographs have 8 bits, and do not need it.
