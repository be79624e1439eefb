# Reconstructs the image, with a decoder and by optimising its pixels.

_target_: bodhi_exp.attacks.inversion.Inversion
# Attack this layer of a backbone: its name, or `middle`. `null` is the last, or the VLM's tokens. A timm model's
# own names, such as `layer1`, work too.
layer: null
# The side, in pixels, at which images are reconstructed and scored, and in which the eye chart's heights are given.
# `null` is the shorter side of your own encoder's input, or else 224.
side: 224
# A folder of further pictures for the attacker to learn from.
public_images: null
# How many cropped, mirrored and recoloured copies of each public image are added.
views: 0
# What the attacker may spend. In `fora`, `fsha` and `idlg` it covers the image decoder, and the practice for
# planted codes.
effort: ${effort}
# The model that scores `likeness`: the Hub name or the folder of a DINOv2 or a ViT. `auto` takes one that is not
# the attacked model, and `null` none.
judge: auto
