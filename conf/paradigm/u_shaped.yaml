# The server holds only the middle layers. The client holds the first and the last, and computes the loss.

defaults:
  - federated
  - _self_

_target_: bodhi_exp.training.paradigms.UShaped
cut: null
# The server's layers end after this many. `null` is three quarters.
second_cut: null
per_client: false
