_target_: bodhi_exp.data.vqa.medical.Slake
root: ???  # a folder, or hf:mdwiratathya/SLAKE-vqa-english
subset: null  # an official part, such as test
split: ${oc.select:vqa_split,auto}  # official; or train, test or all: our own division by image
limit: null  # the most images to use
skip_unreadable: false
max_pixels: 80000000
value_range: null  # black and white in pictures of more than 8 bits, such as [0, 4095]
max_file_gb: 2.0
encoding: null  # of the text files, such as gbk; null is UTF-8, or a guess that the run names
