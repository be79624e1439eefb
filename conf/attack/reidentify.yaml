_target_: bodhi_exp.attacks.reidentify.Reidentify
crop: 0.8  # the share of each side that the gallery's view keeps
