# Rounds each value to that many bits. Each token also takes two bytes for its scale.

_target_: bodhi_exp.client.codecs.Codec
bits: 8
