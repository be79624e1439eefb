_target_: bodhi_exp.app.housekeeping.upload
# The folder of a run or a sweep, or any folder above them. `null` is `workdir`.
folder: null
