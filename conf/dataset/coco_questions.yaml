# Yes-or-no questions made from COCO or YOLO annotations, about up to two objects that are in each image and one
# that is not.

_target_: bodhi_exp.data.vqa.templated.CocoQuestions
root: ???
subset: val2017
# Never ask about these objects.
avoid: ${concepts}
# As in vqav2.
split: auto
limit: null
skip_unreadable: false
max_pixels: 80000000
value_range: null
max_file_gb: 2.0
