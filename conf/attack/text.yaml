defaults:
  - _self_
  - override /paradigm@_global_.paradigm: split

_target_: bodhi_exp.attacks.text.Text
questions: 200  # the most victims' questions to read
strings: 48  # of random tokens, which the attacker learns from beside the public questions
shortlist: 32  # how many candidates for a position forward passes check, unless none fits; 1 checks none
