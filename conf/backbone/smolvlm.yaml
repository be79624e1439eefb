# As in blip.

_target_: bodhi_exp.backbones.towers.SmolVlm
# As in siglip.
name: HuggingFaceTB/SmolVLM-256M-Instruct
batch_size: 2
device: ${device}
