# As in vqa_rad.

_target_: bodhi_exp.data.vqa.medical.Slake
root: ???
subset: null
# As in vqav2.
split: ${oc.select:vqa_split,auto}
limit: null
skip_unreadable: false
max_pixels: 80000000
value_range: null
max_file_gb: 2.0
encoding: null
