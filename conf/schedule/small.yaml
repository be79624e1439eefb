_target_: bodhi_exp.training.schedule.Schedule
rounds: 3
steps: 10  # optimiser steps in a round, shared out among the clients
batch_size: 4
accumulation: 1  # micro-batches in a step
learning_rate: 1.0e-4
warmup: 0.05  # the share of the run over which the learning rate rises, before it falls along a cosine
clip: 1.0
weight_decay: 0.01
