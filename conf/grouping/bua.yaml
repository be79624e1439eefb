_target_: bodhi_exp.grouping.strategies.Bua
mdav: true
k: 8
ncp: true
max_ncp: 0.8
