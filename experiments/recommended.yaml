# @package _global_
# The recommended defence, which blanks the text and barcodes that it detects, and then sends under 8 kB. It does not
# hide which photograph it was. Add `task=attack` to attack it, or `task=finetune` to train behind it.

defaults:
  - override /task: prune
  - override /redaction: ocr
  - override /pruning: divprune
  - override /codec: int2
  - _self_

pruning:
  ratio: 0.16
