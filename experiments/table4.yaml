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
  title: "Table IV: synthetic hierarchical features"
  note: >-
    The paper's own protocol, the same at both sizes.
  metrics: [chi_square, kl, mmd, rmse, wass1, uniform_distance]
  x: epsilon
  reason: >-
    The distances differ only by the random draws. The paper's EMPA figure is the distance from uniform of a five-
    component mixture that has collapsed (the square root of 0.8); with K = 4 it cannot exceed 0.866. Ours is that
    distance for a working fit.
  paper:
    - {label: "Chi-square, epsilon 0.1", metric: chi_square, value: "1.69e7 ± 0.31e7", where: {epsilon: 0.1}}
    - {label: "Chi-square, epsilon 0.01", metric: chi_square, value: "6.27e7 ± 0.96e7", where: {epsilon: 0.01}}
    - {label: "K-L, epsilon 0.1", metric: kl, value: "2.045 ± 0.219", where: {epsilon: 0.1}}
    - {label: "K-L, epsilon 0.01", metric: kl, value: "4.507 ± 0.516", where: {epsilon: 0.01}}
    - {label: "MMD, epsilon 0.1", metric: mmd, value: "0.0135 ± 0.0020", where: {epsilon: 0.1}}
    - {label: "MMD, epsilon 0.01", metric: mmd, value: "0.0197 ± 0.0028", where: {epsilon: 0.01}}
    - {label: "rMSE, epsilon 0.1", metric: rmse, value: "5.45 ± 0.21", where: {epsilon: 0.1}}
    - {label: "rMSE, epsilon 0.01", metric: rmse, value: "54.50 ± 2.15", where: {epsilon: 0.01}}
    - {label: "Wass-1, epsilon 0.1", metric: wass1, value: "1.94 ± 0.13", where: {epsilon: 0.1}}
    - {label: "Wass-1, epsilon 0.01", metric: wass1, value: "23.24 ± 1.59", where: {epsilon: 0.01}}
    - {label: "EMPA, epsilon 0.1", metric: uniform_distance, value: "0.894 ± 0.000", where: {epsilon: 0.1}}
    - {label: "EMPA, epsilon 0.01", metric: uniform_distance, value: "0.894 ± 0.000", where: {epsilon: 0.01}}
