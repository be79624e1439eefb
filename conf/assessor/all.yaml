# Every assessor but `paper_bas`.

defaults:
  - empa@members.empa
  - chi_square@members.chi_square
  - kl@members.kl
  - mmd@members.mmd
  - rmse@members.rmse
  - wass1@members.wass1
  - noise_mle@members.noise_mle
  - moment_reg@members.moment_reg
  - _self_

_target_: bodhi_exp.assessors.base.Several

# members: The assessors, each with its own keys, as in `assessor.members.empa.max_iter`.
