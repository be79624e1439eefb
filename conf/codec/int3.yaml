_target_: bodhi_exp.client.codecs.Codec
bits: 3  # for each value, and two bytes for each token's scale
