_target_: bodhi_exp.backbones.timm_models.Timm
name: timm/resnet50.a1_in1k
size: null  # the model's own
batch_size: 8
device: ${device}
