_target_: bodhi_exp.attacks.legibility.Legibility
layer: null  # attack this layer of a backbone: its name, or middle; null is the last
side: 224  # heights are given in pixels of a picture that is so many high
effort: ${effort}
