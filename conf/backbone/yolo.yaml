_target_: bodhi_exp.backbones.yolo.Yolo
name: ???  # your .pt file
size: 640
batch_size: 4
device: ${device}
