# As in blip.

_target_: bodhi_exp.backbones.towers.Llava
# As in siglip.
name: llava-hf/llava-1.5-7b-hf
batch_size: 4
device: ${device}
