# DTP as the paper's code selects: top-k by utility alone, with the positions renumbered.
defaults:
  - dtp
  - _self_

budget: null
beta: 0.0
diversity: 0.0
keep_positions: false
