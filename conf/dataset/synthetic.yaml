_target_: bodhi_exp.data.synthetic.Synthetic
layers: 4
vectors: 200
dim: 8
sensitive_share: 0.3
