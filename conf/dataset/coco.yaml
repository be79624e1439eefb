# Images with annotations in the format of COCO (Common Objects in Context).

_target_: bodhi_exp.data.coco.Coco
root: ???
# The part to read. `null` is the validation part, or the only one.
split: null
# COCO's JSON file, or YOLO's folder of `.txt` files, if it is not found in `root`.
annotations: null
# The images' folder, if it is not found in `root` or is not the table's. For `yolo` it replaces `split`.
images: null
# Take the `masks` or the `boxes` as the ground truth, or `none` to ignore the annotations. An object with no mask
# gets its box.
regions: masks
# The text files' encoding, such as `gbk`, if it is not UTF-8.
encoding: null
# Refuse a larger file of annotations, questions or features, in gigabytes.
max_file_gb: 2.0
limit: null
folds: 1
fold: 0
skip_unreadable: false
max_pixels: 80000000
value_range: null
