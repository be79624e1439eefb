# All text, barcodes and QR codes, whether or not they can be read. It needs the extra `ocr`.

_target_: bodhi_exp.redaction.ocr.Ocr
# Regular expressions, which ignore case. If given, a line that is read clearly and matches none of them is sent.
patterns: null
margin: 0.01
