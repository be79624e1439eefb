_target_: bodhi_exp.pruning.inside.FastV
layer: 2  # it drops after so many decoder layers
ratio: 0.5  # the share that is dropped; 1 withdraws every visual token
budget: null  # in place of ratio: the share of the tokens that a layer gets on average
keep_positions: true
