_target_: bodhi_exp.app.reproduce.reproduce
# coco, mot, vqav2, vqa_rad: The folders of the real data sets. The built-in photographs stand in for any that is
# not given.
coco: null
mot: null
vqav2: null
vqa_rad: null
# A trained pruner. `null` trains one.
checkpoint: null
# Run only these presets. Empty runs all.
only: []
