# As in siglip.

_target_: bodhi_exp.backbones.contrastive.Clip
# As in siglip.
name: openai/clip-vit-base-patch32
batch_size: 8
device: ${device}
