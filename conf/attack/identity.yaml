_target_: bodhi_exp.attacks.identity.Identity
classes: null  # a table with the columns subject and class, for the score within a class
gallery: 512  # the most photographs that are used, unless subjects are planted; null is all, whose cost grows with their square
layer: null  # attack this layer of a backbone: its name, or middle; null is the last
