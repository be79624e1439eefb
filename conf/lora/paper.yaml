# The paper's settings.

_target_: bodhi_exp.training.adapters.Lora
# The rank of each update.
rank: 32
# Each update is scaled by `alpha / rank`.
alpha: 64
# The dropout on an adapter's input.
dropout: 0.05
