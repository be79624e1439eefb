_target_: bodhi_exp.app.summary.report
sweep: null  # a name or a run id; null is the newest
