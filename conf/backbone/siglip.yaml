_target_: bodhi_exp.backbones.contrastive.Siglip
name: google/siglip-base-patch16-224
batch_size: 8
device: ${device}
