_target_: bodhi_exp.pruning.annotated.Annotated
concepts: ${concepts}  # every token that holds a pixel of these is dropped
margin: 0  # and those within this many cells
min_tokens: 1
stage: after  # drop tokens after the vision encoder; before also paints their pixels grey and encodes again
keep_positions: true
