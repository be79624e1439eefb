defaults:
  - _self_
  - override /paradigm@_global_.paradigm: split

_target_: bodhi_exp.attacks.fora.Fora
steps: 200  # training steps of the attacker's substitute for the client
substitute: public  # the substitute starts from the public model; or scratch, with none of the client's weights
tune: false  # first tune the victim on the data set, under schedule and lora
prune_in_training: true  # false tunes it unpruned, so that it prunes only afterwards
side: 224
public_images: null  # a folder of further pictures to learn from
views: 0  # cropped, mirrored and recoloured views to add of each public image; each one is encoded
effort: ${effort}
judge: auto  # the model that scores likeness: a DINOv2's or a ViT's Hub name or folder; null scores none
