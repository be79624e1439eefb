_target_: bodhi_exp.data.vqa.templated.CocoQuestions
root: ???
subset: val2017  # null takes all that are there
avoid: ${concepts}  # never ask about these
split: auto  # train, test or all: our own division by image
limit: null  # the most images to use
skip_unreadable: false
max_pixels: 80000000
value_range: null  # black and white in pictures of more than 8 bits, such as [0, 4095]
max_file_gb: 2.0
