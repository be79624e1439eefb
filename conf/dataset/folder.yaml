# Every picture in and below a folder.

_target_: bodhi_exp.data.folder.Folder
# The data's folder. For `vqa_table` it is the table, for `image_pairs` the clean pictures, and for `recording` the
# run. A benchmark also takes `hf:OWNER/NAME`, a Parquet release on the Hugging Face Hub.
root: ???
# Use the first so many images, by name, within any fold. `mot` spreads them over the frames. `recording` counts
# each client's batches, and two-dimensional `arrays` count vectors.
limit: null
# folds, fold: Deal the images into `folds` fixed, disjoint subsets, and use number `fold`, counted from 0.
folds: 1
fold: 0
# Skip and count missing or damaged images, in place of stopping.
skip_unreadable: false
# Refuse a larger image.
max_pixels: 80000000
# The values of black and white in pictures of more than 8 bits, such as `[0,4095]`. `null` judges them from the
# whole data set, and `each` from each picture, for scans whose values have no common unit.
value_range: null
