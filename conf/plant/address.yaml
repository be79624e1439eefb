# @package _global_
# A label with a random name, house number and street.

concepts: [secret]

plant:
  _target_: bodhi_exp.data.plants.Address
  size: [0.4, 0.5]
  style: label
