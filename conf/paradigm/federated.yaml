_target_: bodhi_exp.training.paradigms.Federated
clients: 5
dirichlet: null  # skews the shards, more so the smaller it is; null is IID
exact: false  # freeze a shared A, so that averaging is exact
adapter_bits: null  # 8, 4, 3, 2 or 1 rounds the adapters' changes as that codec does, both ways; null sends float32
average_every: 1  # rounds from one average to the next; the last round always ends in one
