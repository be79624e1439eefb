defaults:
  - /backbone@model: detr  # or yolo
  - _self_

_target_: bodhi_exp.redaction.detector.Detector
concepts: ${concepts}
threshold: 0.1  # the least confidence that counts
margin: 0.03  # each box grows by this share of the image's side
