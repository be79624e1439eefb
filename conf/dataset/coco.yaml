_target_: bodhi_exp.data.coco.Coco
root: ???
split: val2017
regions: masks  # or boxes, or none
max_file_gb: 2.0
limit: null
folds: 1
fold: 0
skip_unreadable: false
max_pixels: 80000000
