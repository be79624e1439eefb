_target_: bodhi_exp.data.vqa.gqa.Gqa
root: ???  # a folder, or hf:lmms-lab/GQA
subset: null  # an official part, such as testdev_balanced
split: auto  # train, test or all: our own division by image
limit: null  # images
skip_unreadable: false
max_pixels: 80000000
max_file_gb: 2.0
