# @package _global_
concepts: [secret]

plant:
  _target_: bodhi_exp.data.plants.Address
  size: [0.4, 0.5]  # the label's least and greatest width, as shares of the image's
  style: label  # or slanted, curved, faint, textured, bare (straight on the photograph) or qr
