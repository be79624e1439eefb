# Sends each token's leading principal components, fitted on the public images.

_target_: bodhi_exp.client.codecs.Pca
# How many components are sent. `null` is a quarter of the tokens' width.
components: null
# Bits for each value: 8, 4, 3, 2 or 1. `null` does not round.
bits: null
# Let fine-tuning train the axes, and the server's map back from them.
trainable: false
# Random views of the public images are added, up to 512 pictures in all, until there are so many tokens for each
# channel. `0` adds none.
tokens_per_channel: 16
