# Sends a few learned numbers for each token, with a bounded norm and Gaussian noise of their own.

_target_: bodhi_exp.client.bottleneck.Bottleneck
# The numbers that are sent for each token.
width: 16
# The greatest distance between two codes, in standard deviations of the noise. Smaller means more noise, and `null`
# adds none.
mu: 2.5
# Whether that distance is for a whole `image` or for each token's `vector`. A cut needs `vector`.
clip_scope: image
# Steps of its training on the public images.
steps: 300
bits: null
