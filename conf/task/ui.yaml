_target_: bodhi_exp.app.housekeeping.ui
port: 5000
