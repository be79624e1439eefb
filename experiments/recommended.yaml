# @package _global_
# The recommended defence: blank all text and barcodes, then send under 8 kB. It does not hide which photograph it was.
# Add task=attack or task=finetune to attack it or to train behind it.
defaults:
  - override /task: prune
  - override /redaction: ocr
  - override /pruning: divprune
  - override /codec: int2
  - _self_

pruning:
  ratio: 0.16
