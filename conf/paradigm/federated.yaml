_target_: bodhi_exp.training.paradigms.Federated
clients: 5
dirichlet: null  # skews the shards, more so the smaller it is; null is IID
exact: false  # freeze a shared A, so that averaging is exact
