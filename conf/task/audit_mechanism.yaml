_target_: bodhi_exp.tasks.audit_mechanism.audit_mechanism
shape: [64]    # the shape of one input
trials: 20000  # draws for each input of a pair
mu: null       # also declare a Gaussian trade-off curve; built-in Gaussian noise declares that of epsilon and delta
