_target_: bodhi_exp.app.housekeeping.upload
folder: null  # a run's, a sweep's or any folder above them; null is the workdir
