# Classifies a fact about the image.

_target_: bodhi_exp.attacks.attribute.Attribute
# The fact to infer: one that the data set gives, such as `organ`; `concepts`, for whether one is shown; or
# `yes_no`, for whether the answer is yes or no. `auto` is the data set's first, or else `concepts`.
attribute: auto
# The question that is sent with every image. `null` takes the data set's own, which `yes_no` needs.
question: What is in the picture?
# The classifier also reads the question or, at a cut, the positions after the image.
use_text: true
# The most labelled images that are used. `null` is all, whose memory grows with the square of their number.
examples: 2000
layer: null
