# For the attacks and the frontier: they take the vlm, unless you choose another backbone, a name or a layer.
defaults:
  - siglip
  - _self_

_target_: bodhi_exp.backbones.contrastive.UnchosenSiglip
