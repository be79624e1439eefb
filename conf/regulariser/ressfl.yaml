_target_: bodhi_exp.training.regularisers.ResSfl
weight: 0.3
threshold: 0.5  # the structural similarity of a simulated attacker's images is penalised only above this
every: 5  # that attacker learns from one batch in so many
rate: 0.1  # the client's learning rate over the server's
pretraining_steps: 50  # on public_images, before the run
pretraining_weight: 0.6
