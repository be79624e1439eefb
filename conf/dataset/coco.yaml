_target_: bodhi_exp.data.coco.Coco
root: ???
split: null  # val2017, another validation split, or the only one
annotations: null  # the JSON file, if it is not found in root
images: null  # the images' folder, if it is not found in root
regions: masks  # or boxes, or none
encoding: null  # the text encoding, such as gbk, if it is not UTF-8
max_file_gb: 2.0
limit: null
folds: 1
fold: 0
skip_unreadable: false
max_pixels: 80000000
value_range: null  # black and white in pictures of more than 8 bits, such as [0, 4095]
