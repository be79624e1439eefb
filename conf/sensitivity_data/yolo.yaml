# As in coco.

_target_: bodhi_exp.sensitivity.head_data.YoloLabels
root: ???
split: train
validation: val
limit: 2000
skip_unreadable: false
max_pixels: 80000000
encoding: null
max_file_gb: 2.0
