_target_: bodhi_exp.data.mot.Mot
root: ???
split: train
first_frame: null  # the number that gt.txt gives to the first picture, if names do not tell
encoding: null  # the text encoding, such as gbk, if it is not UTF-8
max_file_gb: 2.0
limit: null
folds: 1
fold: 0
skip_unreadable: false
max_pixels: 80000000
value_range: null  # black and white in pictures of more than 8 bits, such as [0, 4095]
