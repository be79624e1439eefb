# The feature-oriented reconstruction attack: builds a substitute for a client that it cannot query, and inverts
# that.

defaults:
  - _self_
  - override /paradigm@_global_.paradigm: split

_target_: bodhi_exp.attacks.fora.Fora
# The steps of training the substitute, the batches on which the victim is steered (at `schedule.batch_size` and
# `schedule.learning_rate`), or the steps of gradient matching for each victim whose tokens cannot be unmixed.
steps: 200
# The substitute starts from the `public` model, or from `scratch`.
substitute: public
# First fine-tune the victim on the data set, under `schedule` and `lora`.
tune: false
# With `false`, the victim trains unpruned, and prunes only afterwards. `fora` then needs `tune=true`.
prune_in_training: true
side: 224
public_images: null
views: 0
effort: ${effort}
judge: auto
