# The VQAv2, OK-VQA and GQA question sets.

_target_: bodhi_exp.data.vqa.coco_vqa.Vqav2
root: ???
# One official part, such as `val2014`, or a value of the table's split column. `null` is all that have answers.
subset: null
# A COCO or YOLO folder whose annotations are joined to the images by their ids. An image that they lack counts as
# unlabelled.
masks: null
# `train` and `test` are our own division by image, 80% to 20%, and `all` is both. `auto` trains on the one and
# tests on the other. `official` uses the data set's own parts. A benchmark and `vqa_table` follow `vqa_split`.
split: ${oc.select:vqa_split,auto}
limit: null
skip_unreadable: false
max_pixels: 80000000
value_range: null
max_file_gb: 2.0
encoding: null
