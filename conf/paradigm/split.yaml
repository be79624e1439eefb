# Each client holds the decoder's first layers, and the server holds the rest. It is sent the activations at the
# cut, and in training the answers.

defaults:
  - federated
  - _self_

_target_: bodhi_exp.training.paradigms.Split
# How many decoder layers come before the server's. `null` is half for `split`, and a quarter for `u_shaped`.
cut: null
# Leave each client its own adapters, as the paper does, in place of averaging them.
per_client: false
