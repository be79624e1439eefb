# Paints nothing, and shrinks the image.

_target_: bodhi_exp.redaction.downscale.Downscale
# The most pixels along the longer side.
side: 128

# +margin: It has no boxes to grow.
