defaults:
  - _self_
  - override /paradigm@_global_.paradigm: split

_target_: bodhi_exp.attacks.text.Text
questions: 200  # the most victims' questions to read
strings: 48  # strings of random tokens that the attacker learns from, beside the public questions
shortlist: 32  # candidate tokens for each position that are checked by running the client's layers; 1 checks none
