_target_: bodhi_exp.data.arrays.Arrays
clean: ???
observed: ???
sensitive: null  # masks of the vectors declared noised; null means all
limit: null
max_file_gb: 8.0
