# The default of the attacks and the frontier, which then take the VLM. It becomes `siglip` once you set its `name`
# or a layer.

defaults:
  - siglip
  - _self_

_target_: bodhi_exp.backbones.contrastive.UnchosenSiglip

# name: As in siglip.
