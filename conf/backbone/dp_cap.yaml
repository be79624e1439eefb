# As in vip.

_target_: bodhi_exp.backbones.mae.DpCap
# Your `.pt` file for YOLO, or the authors' `.pth` file.
name: ???
batch_size: 8
device: ${device}
