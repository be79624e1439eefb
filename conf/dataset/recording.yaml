_target_: bodhi_exp.data.recording.ClientRecording
root: ???  # a run of task=finetune task.record=true
limit: null  # the most batches to read of each client
max_file_gb: 8.0
