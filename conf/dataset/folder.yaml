_target_: bodhi_exp.data.folder.Folder
root: ???
limit: null
folds: 1
fold: 0
skip_unreadable: false
max_pixels: 80000000
value_range: null  # black and white in pictures of more than 8 bits, such as [0, 4095]
