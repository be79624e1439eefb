defaults:
  - federated
  - _self_

_target_: bodhi_exp.training.paradigms.UShaped
cut: null  # how many decoder layers come before the server's; null is a quarter of the depth
second_cut: null  # the server's layers end after this many; null is three quarters of the depth
per_client: false  # leave each client its own adapters, as the paper does
