_target_: bodhi_exp.client.bottleneck.Bottleneck
width: 16  # numbers for each token
mu: 2.5  # the greatest distance between two codes, in standard deviations of the noise; null adds none
clip_scope: image  # or vector, which bounds each token by itself; a cut needs that
steps: 300  # training steps, on the public images
bits: null  # 8, 4, 3, 2 or 1 also rounds the numbers
