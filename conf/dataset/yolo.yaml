# Images with labels in the format of the YOLO detectors.

_target_: bodhi_exp.data.yolo.Yolo
root: ???
# As in coco.
split: null
images: null
annotations: null
# The file that names the classes, if it is not `data.yaml`, `classes.txt` or `obj.names`.
classes: null
# What long rows hold: upright `boxes`, whose further numbers are ignored, or `polygons`.
rows: auto
regions: masks
encoding: null
max_file_gb: 2.0
limit: null
folds: 1
fold: 0
skip_unreadable: false
max_pixels: 80000000
value_range: null
