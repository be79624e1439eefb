_target_: bodhi_exp.backbones.contrastive.Clip
name: openai/clip-vit-base-patch32
batch_size: 8
device: ${device}
