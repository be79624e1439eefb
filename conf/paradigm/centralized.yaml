# The decoder is not cut. One server holds all of it, and is sent the visual tokens and the text. Fine-tuning
# simulates that in one process, so it counts no bytes.

_target_: bodhi_exp.training.paradigms.Centralized

# +exact: Freeze LoRA's A.

# +clients, +dirichlet, +adapter_bits, +average_every: Leave these as they are: there is only one party.
