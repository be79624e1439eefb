# @package _global_
# A photograph of one of your subjects.

concepts: [secret]

plant:
  _target_: bodhi_exp.data.plants.Subject
  # A folder with a subfolder of two or more photographs for each subject. A `labels.csv` there, with the columns
  # `subject` and `class`, gives their classes.
  root: ???
  size: [0.33, 0.42]
