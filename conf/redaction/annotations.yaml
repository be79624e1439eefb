# The boxes around the data set's annotations of the concepts.

_target_: bodhi_exp.redaction.annotations.Annotations
concepts: ${concepts}
margin: 0.01
