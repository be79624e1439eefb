defaults:
  - _self_
  - override /paradigm@_global_.paradigm: federated

_target_: bodhi_exp.attacks.idlg.Idlg
images: 4  # how many images are attacked
steps: 30  # steps of gradient matching, for each image
candidates: 8  # how many common answers are tried
side: 224
public_images: null  # a folder of further pictures to learn from
views: 0  # cropped, mirrored and recoloured views to add of each public image; each one is encoded
effort: ${effort}
judge: auto  # the model that scores likeness: a DINOv2's or a ViT's Hub name or folder; null scores none
