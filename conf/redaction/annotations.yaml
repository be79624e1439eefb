_target_: bodhi_exp.redaction.annotations.Annotations
concepts: ${concepts}
margin: 0.01  # each box grows by this share of the image's side
