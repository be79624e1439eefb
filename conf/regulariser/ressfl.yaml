# ResSFL: the structural similarity (SSIM) between the images and what a simulated attacker reconstructs.

_target_: bodhi_exp.training.regularisers.ResSfl
# The term's weight, beside the answer's loss.
weight: 0.3
# Only SSIM above this is penalised.
threshold: 0.5
# The simulated attacker learns from one batch in so many.
every: 5
# The client's learning rate over the server's.
rate: 0.1
# pretraining_steps, pretraining_weight: Steps of training on the public images before the run, and the term's
# weight in them.
pretraining_steps: 50
pretraining_weight: 0.6
