# The default of the attacks and the frontier, which then take the vlm. It is SigLIP once you set a name or a layer.
defaults:
  - siglip
  - _self_

_target_: bodhi_exp.backbones.contrastive.UnchosenSiglip
