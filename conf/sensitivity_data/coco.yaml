# Images with annotations in that format.

_target_: bodhi_exp.sensitivity.head_data.CocoLabels
# The data's folder. `null` takes the eight built-in photographs.
root: null
# The part to train on.
split: train2017
# The part on which the head is scored, or `null`.
validation: val2017
# The most images for training, drawn at random, and as many for validation.
limit: 2000
# skip_unreadable, max_pixels: As in [`dataset`](docs/reference/settings.md#dataset).
skip_unreadable: false
max_pixels: 80000000
# encoding, max_file_gb: As in [`dataset`](docs/reference/settings.md#dataset).
encoding: null
max_file_gb: 2.0
