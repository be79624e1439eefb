_target_: bodhi_exp.data.arrays.Arrays
clean: ???
observed: ???
sensitive: null  # masks of the vectors declared noised; null means all
limit: null
precision: ${precision}  # NumPy saves bfloat16 without its name
max_file_gb: 8.0
