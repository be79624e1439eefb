_target_: bodhi_exp.redaction.ocr.Ocr
patterns: ['(\d\D{0,2}){4}', '\S@\S']  # a line that holds one is blanked: four digits close together, or an e-mail address
margin: 0.01  # each box grows by this share of the image's side
