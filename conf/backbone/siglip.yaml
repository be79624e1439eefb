# The vision tower of SigLIP or CLIP, whose patches can be compared with text.

_target_: bodhi_exp.backbones.contrastive.Siglip
# The weights: a name on the Hugging Face Hub, or a folder. `owner/model@revision` pins a branch, a tag or a commit.
name: google/siglip-base-patch16-224
# Images that are encoded together.
batch_size: 8
# Where the model runs.
device: ${device}
