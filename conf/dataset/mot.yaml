# Video frames with boxes in the format of the multiple object tracking (MOT) benchmarks.

_target_: bodhi_exp.data.mot.Mot
root: ???
# As in coco.
split: train
# The number that `gt.txt` gives to each sequence's first picture, if the file names do not tell.
first_frame: null
encoding: null
max_file_gb: 2.0
limit: null
folds: 1
fold: 0
skip_unreadable: false
max_pixels: 80000000
value_range: null
