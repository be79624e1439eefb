# @package _global_
defaults:
  - override /dataset: synthetic
  - override /mechanism: gaussian
  - override /assessor: all
  - _self_

hydra:
  mode: MULTIRUN
  sweeper:
    params:
      epsilon: 0.1,0.01
      seed: range(5)

summary:
  title: "Table S1: the baselines that estimate the budget"
  note: >-
    The paper's own protocol, the same at both sizes. Errors are relative: |estimate / epsilon - 1|.
  metrics: [moment_reg_epsilon_error, noise_mle_epsilon_error, wass1]
  x: epsilon
  reason: >-
    Both pool the two budgets. Our MomentReg is scored on budgets and
    draws that it was not fitted on; 2e-5 is below what any estimator can reach from 1,900 noised values.
  paper:
    - {label: "MomentReg, rMSE of epsilon", metric: moment_reg, about: epsilon_declared, value: "2.12e-5", where: {}}
    - {label: "NoiseMLE, rMSE of epsilon", metric: noise_mle, about: epsilon_declared, value: "0.055", where: {}}
    - {label: "Wass-1, epsilon 0.1", metric: wass1, value: "1.94 ± 0.13", where: {epsilon: 0.1}}
    - {label: "Wass-1, epsilon 0.01", metric: wass1, value: "23.24 ± 1.59", where: {epsilon: 0.01}}
