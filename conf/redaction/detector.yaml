# The boxes in which an object detector sees the concepts.

defaults:
  - /backbone@model: detr  # or yolo
  - _self_

_target_: bodhi_exp.redaction.detector.Detector
# What is painted over.
concepts: ${concepts}
# The least confidence of a detection that counts.
threshold: 0.1
# Each box grows by this share of the image's side, in every direction.
margin: 0.03

# model: The detector, DETR or YOLO. It takes that backbone's keys, as in `redaction.model.name`.
