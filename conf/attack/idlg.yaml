defaults:
  - _self_
  - override /paradigm@_global_.paradigm: federated

_target_: bodhi_exp.attacks.idlg.Idlg
images: 12  # how many images are attacked
earlier_steps: 4  # with no adapter, the model first trains for so many steps; before the first, A has no gradient
unmixing_steps: 300  # for each image whose tokens' span the gradient shows
steps: 30  # steps of gradient matching, for any other image
candidates: 8  # how many common answers are tried
side: 224
public_images: null  # a folder of further pictures to learn from
views: 0  # cropped, mirrored and recoloured views to add of each public image; each one is encoded
effort: ${effort}
judge: auto  # the model that scores likeness: a DINOv2's or a ViT's Hub name or folder; null scores none
