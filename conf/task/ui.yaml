_target_: bodhi_exp.app.housekeeping.ui
# The port on 127.0.0.1.
port: 5000
