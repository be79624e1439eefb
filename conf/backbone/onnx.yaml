_target_: bodhi_exp.backbones.onnx_file.Onnx
path: ???  # the .onnx file
size: null  # a side, or [height, width], if the file leaves them free; null is then 224
mean: null  # of each channel, if the file expects normalised pixels; otherwise it gets them from 0 to 1
std: null
