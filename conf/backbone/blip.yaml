_target_: bodhi_exp.backbones.towers.Blip
name: Salesforce/blip-vqa-base
batch_size: 4
device: ${device}
