_target_: bodhi_exp.app.reproduce.reproduce
coco: null  # the folders of COCO and of MOT; without them the built-in photographs stand in
mot: null
only: []    # run just these presets
