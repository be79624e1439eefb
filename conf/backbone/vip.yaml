# The encoder of ViP, a masked autoencoder, or of DP-Cap, a captioner, from its authors' checkpoint.

_target_: bodhi_exp.backbones.mae.Vip
# As in dp_cap.
name: ???
batch_size: 8
device: ${device}
