# Asks the VLM its own questions of the tokens that were sent.

_target_: bodhi_exp.attacks.readout.Readout
# What is asked: the planted `code`, each image's other questions in the `dataset`, or a list of your own. `auto`
# asks for a planted code or address if there is one.
questions: auto
# How many codes the attacker plants in public images, to learn from.
practice: 512
# Passes over those to fine-tune its decoder, unless it reads them untuned. 0 never tunes.
epochs: 1
