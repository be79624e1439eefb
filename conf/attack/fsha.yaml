defaults:
  - _self_
  - override /paradigm@_global_.paradigm: split

_target_: bodhi_exp.attacks.fsha.Fsha
steps: 300  # batches on which the victim is steered, at schedule.batch_size and schedule.learning_rate
pilot_steps: null  # training steps of the server's own encoder, the pilot; null is as many as steps
pilot_rate: 3.0e-4
prune_in_training: true  # false steers an unpruned client, which prunes only afterwards
side: 224
public_images: null  # a folder of further pictures to learn from
views: 0  # cropped, mirrored and recoloured views to add of each public image; each one is encoded
effort: ${effort}
judge: auto  # the model that scores likeness: a DINOv2's or a ViT's Hub name or folder; null scores none
