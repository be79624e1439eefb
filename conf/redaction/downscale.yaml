_target_: bodhi_exp.redaction.downscale.Downscale
side: 128  # the picture is shrunk until its longer side has at most so many pixels; nothing is blanked
