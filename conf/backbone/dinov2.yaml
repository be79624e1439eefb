# The self-supervised DINOv2.

_target_: bodhi_exp.backbones.towers.Dinov2
# As in siglip.
name: facebook/dinov2-small
size: 224
batch_size: 8
device: ${device}
