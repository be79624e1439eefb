# As in detr.

_target_: bodhi_exp.backbones.yolo.Yolo
# As in dp_cap.
name: ???
size: 640
batch_size: 4
device: ${device}
