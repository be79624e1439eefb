# Reads printed codes of four heights.

_target_: bodhi_exp.attacks.legibility.Legibility
layer: null
side: null
effort: ${effort}
