_target_: bodhi_exp.attacks.reidentify.Reidentify
crop: 0.8  # the share of each side that the gallery's view keeps
layer: null  # of a backbone: a name, or middle; null is the last
