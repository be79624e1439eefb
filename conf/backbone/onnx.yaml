# [An ONNX file](docs/reference/models.md#onnx-files) of your own.

_target_: bodhi_exp.backbones.onnx_file.Onnx
# The file.
path: ???
size: null
# mean, std: Of each channel, if the file expects normalised pixels.
mean: null
std: null
