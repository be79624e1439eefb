_target_: bodhi_exp.sensitivity.head_data.YoloLabels
root: ???
split: train
validation: val  # or null
limit: 2000
skip_unreadable: false
max_pixels: 80000000
encoding: null  # the text encoding, such as gbk, if it is not UTF-8
max_file_gb: 2.0
