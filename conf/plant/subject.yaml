# @package _global_
concepts: [secret]

plant:
  _target_: bodhi_exp.data.plants.Subject
  root: ???  # a folder for each subject; a labels.csv with the columns subject and class is read too
  size: [0.33, 0.42]  # the inset's least and greatest share of each side
