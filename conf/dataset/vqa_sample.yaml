# Eighteen model-labelled questions about the eight photographs.

_target_: bodhi_exp.data.vqa.sample.VqaSample
# As in vqav2.
split: all
limit: null

# +subset, +skip_unreadable, +max_pixels: The built-in questions need none of these.
