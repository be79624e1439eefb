# A short run.

_target_: bodhi_exp.training.schedule.Schedule
# The number of rounds. Each ends in a checkpoint.
rounds: 3
# Optimiser steps in a round, shared out among the clients, so that every paradigm sees as many examples.
steps: 10
# Examples in one batch.
batch_size: 4
# Batches whose gradients make one step.
accumulation: 1
# The peak learning rate.
learning_rate: 1.0e-4
# The share of the run over which the rate rises, before it falls along a cosine.
warmup: 0.05
# The largest norm of a step's gradient, over the client's and the server's adapters together.
clip: 1.0
# The optimiser's weight decay.
weight_decay: 0.01
