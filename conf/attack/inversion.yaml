_target_: bodhi_exp.attacks.inversion.Inversion
layer: null  # attack this layer of a backbone: its name, or middle; null is the last
side: 224  # pixels, at which images are scored
public_images: null  # a folder of further pictures to learn from
views: 0  # cropped, mirrored and recoloured views to add of each public image; each one is encoded
effort: ${effort}
judge: auto  # the model that scores likeness: a DINOv2's or a ViT's Hub name or folder; null scores none
