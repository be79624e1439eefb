# The DETR (detection transformer) or a YOLO object detector.

_target_: bodhi_exp.backbones.detr.Detr
# As in siglip.
name: facebook/detr-resnet-50
# The side, in pixels, to which an image is stretched. `null` is the model's own. `onnx` also takes
# `[height, width]`.
size: 512
batch_size: 2
device: ${device}
