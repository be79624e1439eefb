_target_: bodhi_exp.attacks.readout.Readout
questions: auto  # code, with plant=code; dataset, for each image's other questions; or a list of your own
practice: 512  # codes that the attacker plants in public_images, to learn from
epochs: 1  # passes over those to tune the attacker's decoder, unless it reads them untuned; 0 never tunes
