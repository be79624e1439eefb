_target_: bodhi_exp.data.sample.Sample
limit: null
folds: 1
fold: 0
skip_unreadable: false
max_pixels: 80000000
