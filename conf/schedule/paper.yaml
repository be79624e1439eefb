# The paper's 20 rounds of 100 batches of 16, taken as the total of all clients.

defaults:
  - small
  - _self_

rounds: 20
steps: 50
batch_size: 16
accumulation: 2
