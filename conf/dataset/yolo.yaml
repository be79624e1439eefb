_target_: bodhi_exp.data.yolo.Yolo
root: ???
split: null  # the validation split, or the only one
images: null  # the images' folder, in place of a split
annotations: null  # the folder of .txt files, if it is not found
classes: null  # the file that names the classes, if it is not found
rows: auto  # or boxes, whose further numbers are ignored, or polygons
regions: masks  # or boxes, or none
encoding: null  # the text encoding, such as gbk, if it is not UTF-8
max_file_gb: 2.0
limit: null
folds: 1
fold: 0
skip_unreadable: false
max_pixels: 80000000
value_range: null  # black and white in pictures of more than 8 bits, such as [0, 4095]
