# Reads the question and the answer from the activations at a cut.

defaults:
  - _self_
  - override /paradigm@_global_.paradigm: split

_target_: bodhi_exp.attacks.text.Text
# As in membership.
questions: 200
# How many strings of random tokens the attacker learns from, beside the public questions. Raise it for a wider
# model, or for a defence that both rotates and adds noise.
strings: 48
# How many candidate tokens for a position are checked by running the client's layers, unless none fits. 1 checks
# none.
shortlist: 32
