# Drops every token that holds an annotated pixel of the concepts.

_target_: bodhi_exp.pruning.annotated.Annotated
# Whose tokens are dropped.
concepts: ${concepts}
# Also drop the tokens within this many cells of those.
margin: 0
min_tokens: 1
stage: after
keep_positions: true
