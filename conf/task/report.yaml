_target_: bodhi_exp.app.summary.report
# The sweep's name, or the start of its run id. `null` is the newest.
sweep: null
