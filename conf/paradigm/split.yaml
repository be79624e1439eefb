defaults:
  - federated
  - _self_

_target_: bodhi_exp.training.paradigms.Split
cut: null  # how many decoder layers the client has; null is half
per_client: false  # leave each client its own adapters, as the paper does
