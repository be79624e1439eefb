# As in int8.

_target_: bodhi_exp.client.codecs.Codec
bits: 3
