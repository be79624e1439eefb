_target_: bodhi_exp.training.adapters.Lora
rank: 32
alpha: 64
dropout: 0.05
