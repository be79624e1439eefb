# One folder of images for each label. Those that are named in `concepts` are sensitive.

_target_: bodhi_exp.sensitivity.head_data.FolderLabels
root: ???
limit: 2000
skip_unreadable: false
max_pixels: 80000000
