defaults:
  - federated
  - _self_

_target_: bodhi_exp.training.paradigms.UShaped
cut: null  # the server has the layers from here; null is a quarter of the depth
second_cut: null  # up to here; null is three quarters
per_client: false  # leave each client its own adapters, as the paper does
