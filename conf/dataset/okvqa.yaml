# As in vqav2.

_target_: bodhi_exp.data.vqa.coco_vqa.OkVqa
root: ???
subset: null
# As in vqav2.
masks: null
# As in vqav2.
split: ${oc.select:vqa_split,auto}
limit: null
skip_unreadable: false
max_pixels: 80000000
value_range: null
max_file_gb: 2.0
encoding: null
