_target_: bodhi_exp.attacks.inversion.Inversion
layer: null  # of a backbone: a name, or middle; null is the last
side: 224  # pixels, at which images are scored
