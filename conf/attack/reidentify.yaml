# Finds which photograph of a gallery was sent.

_target_: bodhi_exp.attacks.reidentify.Reidentify
# The share of each side that the gallery's view of an image keeps.
crop: 0.8
# Also match on the annotated sensitive regions alone.
regions: true
# The most candidates for each message, 16 or more. The images are divided into galleries of that size, of which
# one is in memory at a time. `null` is all images, whose cost grows with the square of their number.
gallery: 128
layer: null
