_target_: bodhi_exp.redaction.ocr.Ocr
patterns: null  # all text and barcodes. With a list of regular expressions, a legible line that matches none is sent
margin: 0.01  # each box grows by this share of the image's side
