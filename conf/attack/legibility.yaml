_target_: bodhi_exp.attacks.legibility.Legibility
layer: null  # attack this layer of a backbone: its name, or middle; null is the last
side: null  # heights are given in pixels of a picture that is so many high; null is your own encoder's input, or 224
effort: ${effort}
