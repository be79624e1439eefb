# The default: runs every combination that has not finished.

_target_: hydra_plugins.bodhi_exp_grid.GridSweeper
# How many cells a parallel launcher gets at a time. `null` is all.
max_batch_size: null
# The settings to sweep and their values, as a preset lists them.
params: null
