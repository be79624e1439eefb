_target_: bodhi_exp.attacks.reidentify.Reidentify
crop: 0.8  # the share of each side that the gallery's view keeps
regions: true  # also match each image's sensitive regions, where those are annotated
gallery: 128  # the most candidates for each message; null is all the images, whose cost grows with their square
layer: null  # attack this layer of a backbone: its name, or middle; null is the last
