_target_: bodhi_exp.sensitivity.annotations.Annotations
