_target_: bodhi_exp.backbones.towers.SmolVlm
name: HuggingFaceTB/SmolVLM-256M-Instruct
batch_size: 2
device: ${device}
