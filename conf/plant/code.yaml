# @package _global_
# A label such as "ID 865230".

concepts: [secret]

plant:
  _target_: bodhi_exp.data.plants.Code
  # The code's length, up to 12.
  digits: 6
  # The secret's least and greatest width, as shares of the image's. `[0.12,0.15]` gives a code in small print.
  size: [0.3, 0.37]
  # `label` is dark and upright print on a light label. The others are harder for a redaction to find: `slanted` by
  # 15 to 60 degrees, `curved` along an arc of 60 to 150, `faint` with 8% to 20% of the contrast, on a `textured`
  # ground, `bare` on the photograph, or a `qr` code, which needs the extra `ocr`.
  style: label
