_target_: bodhi_exp.data.folder.Folder
root: ???
limit: null
folds: 1
fold: 0
skip_unreadable: false
max_pixels: 80000000
