# Features that your own pipeline saved, before and after its noise.

_target_: bodhi_exp.data.arrays.Arrays
# The file of features before any clip and noise.
clean: ???
# The file of noised features, or the folder of perturbed pictures under the clean ones' names.
observed: ???
# A file of masks that mark the vectors that are declared noised. `null` is all.
sensitive: null
limit: null
# The format of values that were saved as raw bits, as NumPy saves `bfloat16`.
precision: ${precision}
max_file_gb: 8.0
