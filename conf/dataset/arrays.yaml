_target_: bodhi_exp.data.arrays.Arrays
clean: ???
observed: ???
sensitive: null  # masks of the vectors declared noised; null means all
limit: null
precision: ${precision}  # the format of values that were saved as raw bits, as NumPy saves bfloat16
max_file_gb: 8.0
