_target_: hydra_plugins.bodhi_exp_grid.GridSweeper
max_batch_size: null  # how many cells a parallel launcher gets at a time
params: null
