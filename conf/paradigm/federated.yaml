_target_: bodhi_exp.training.paradigms.Federated
clients: 5
dirichlet: null  # divides the images unevenly among the clients, more so the smaller it is; null deals them at random
exact: false  # freeze LoRA's matrix A, which all clients share, so that averaging B is exact
adapter_bits: null  # 8, 4, 3, 2 or 1: send the adapters' changes in so many bits, both ways; null sends float32
average_every: 1  # rounds from one average to the next; the last round always ends in one
