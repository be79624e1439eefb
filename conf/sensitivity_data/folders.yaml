_target_: bodhi_exp.sensitivity.head_data.FolderLabels
root: ???  # one folder per label; those named in concepts are sensitive
limit: 2000
skip_unreadable: false
max_pixels: 80000000
