_target_: bodhi_exp.attacks.attribute.Attribute
attribute: auto  # the fact to infer: the data set's own, such as organ; concepts (is one shown?); or yes_no
question: What is in the picture?  # sent with every image; null takes the data set's own questions
use_text: true  # also look at the positions after the image
examples: 2000  # the most labelled images that are used; null is all, whose memory grows with their square
layer: null  # attack this layer of a backbone: its name, or middle; null is the last
