_target_: bodhi_exp.pruning.inside.PyramidDrop
layers: null  # it drops after each of these decoder layers; null is each quarter of the depth
ratio: 0.5  # the share that each drop removes of what reaches it
budget: null  # in place of ratio: the share of the tokens that a layer gets on average
keep_positions: false
