# Tells who is pictured, going by other photographs of them.

_target_: bodhi_exp.attacks.identity.Identity
# A table with the columns `subject` and `class`, for the score within a class.
classes: null
# The most photographs that are used, unless subjects are planted. `null` is all, whose cost grows with the square
# of their number.
gallery: 512
layer: null
