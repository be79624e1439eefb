_target_: bodhi_exp.attacks.attribute.Attribute
attribute: auto  # the data set's own, such as organ; concepts (is one in the image?); or the paper's yes_no
question: What is in the picture?  # null asks the data set's own
use_text: true  # also look at the positions after the image
layer: null  # of a backbone: a name, or middle; null is the last
