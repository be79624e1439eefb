_target_: bodhi_exp.app.housekeeping.cache
clear: false
