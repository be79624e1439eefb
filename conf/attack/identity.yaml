_target_: bodhi_exp.attacks.identity.Identity
classes: null  # a table with the columns subject and class, for the score within a class
layer: null  # of a backbone: a name, or middle; null is the last
