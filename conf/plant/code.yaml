# @package _global_
concepts: [secret]

plant:
  _target_: bodhi_exp.data.plants.Code
  digits: 6
  size: [0.3, 0.37]  # the label's least and greatest width, as shares of the image's
  style: label  # or slanted, curved, faint, textured, bare (straight on the photograph) or qr
