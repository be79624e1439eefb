_target_: bodhi_exp.attacks.inversion.Inversion
layer: null  # a layer of the audit's backbone, or middle, in place of the vlm
side: 224  # pixels, at which images are scored
