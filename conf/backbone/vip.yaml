_target_: bodhi_exp.backbones.mae.Vip
name: ???  # the authors' .pth file
batch_size: 8
device: ${device}
