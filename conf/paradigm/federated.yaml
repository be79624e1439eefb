# Each client holds the whole model, and sends only its adapters, which the server averages.

_target_: bodhi_exp.training.paradigms.Federated
# The number of clients, among which the training images are divided.
clients: 5
# Divide each kind of image unevenly, by a Dirichlet distribution with this concentration. Smaller is more uneven.
# `null` deals the images out at random.
dirichlet: null
# Freeze LoRA's A, which all clients share, so that the mean of their B is exactly their mean update.
exact: false
# Send the adapters' changes in 8, 4, 3, 2 or 1 bits a value, both ways. With their scales, 8 bits take 25% of the
# bytes, and 4 bits 13%. What is rounded away is lost. `null` sends the weights in `float32`.
adapter_bits: null
# Rounds from one average to the next. The last round always ends in one.
average_every: 1
