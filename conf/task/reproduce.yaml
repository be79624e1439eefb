_target_: bodhi_exp.app.reproduce.reproduce
coco: null  # the folders of the real data; without them the built-in photographs stand in
mot: null
vqav2: null
vqa_rad: null
checkpoint: null  # a trained pruner; null trains one
only: []    # run just these presets
