# The vision tower of that VLM.

_target_: bodhi_exp.backbones.towers.Blip
# As in siglip.
name: Salesforce/blip-vqa-base
batch_size: 4
device: ${device}
