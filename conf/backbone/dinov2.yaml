_target_: bodhi_exp.backbones.towers.Dinov2
name: facebook/dinov2-small
size: 224
batch_size: 8
device: ${device}
