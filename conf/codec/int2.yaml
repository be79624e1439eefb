_target_: bodhi_exp.client.codecs.Codec
bits: 2  # bits for each value; each token also takes two bytes for its scale
