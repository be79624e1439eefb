# Sends the values as they are.

_target_: bodhi_exp.client.codecs.Codec

# +bits: Rounds to so many bits, as `codec=int8` and the like do.
