# Random Gaussian vectors, as in the Bodhi VLM paper.

_target_: bodhi_exp.data.synthetic.Synthetic
# layers, vectors, dim: The number of layers, the vectors in each, and their width.
layers: 4
vectors: 200
dim: 8
# The chance that a vector is marked sensitive.
sensitive_share: 0.3
