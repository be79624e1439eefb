# What the clients of a fine-tuning run recorded. Each client counts as one layer.

_target_: bodhi_exp.data.recording.ClientRecording
root: ???
limit: null
max_file_gb: 8.0
