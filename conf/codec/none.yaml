_target_: bodhi_exp.client.codecs.Codec
