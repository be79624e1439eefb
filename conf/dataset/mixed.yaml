# Several data sets of questions together.

_target_: bodhi_exp.data.vqa.mixed.Mixed
# The data sets, by name. Add one with `+dataset@dataset.parts.a=vqav2 dataset.parts.a.root=DIR`.
parts: {}
