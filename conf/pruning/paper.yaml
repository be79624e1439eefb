# DTP as the paper's code selects: by utility alone, with the positions renumbered.

defaults:
  - dtp
  - _self_

# As in dtp.
budget: null
beta: 0.0
diversity: 0.0
keep_positions: false

# text_encoder: As in dtp.
