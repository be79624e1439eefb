_target_: bodhi_exp.backbones.detr.Detr
name: facebook/detr-resnet-50
size: 512
batch_size: 2
device: ${device}
