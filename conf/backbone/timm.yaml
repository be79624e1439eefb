# A model of the timm library.

_target_: bodhi_exp.backbones.timm_models.Timm
# As in siglip.
name: timm/resnet50.a1_in1k
size: null
batch_size: 8
device: ${device}
