# @package _global_
task:
  probe_factor: 0.98
  noise_to_feature: 1.0

hydra:
  mode: MULTIRUN
  sweeper:
    params:
      dataset: ${sized:sample,coco}
      dataset.limit: ${sized:61,500}
      assessor.covariance: diagonal,full
      seed: range(5)

summary:
  title: "Diagonal against full covariance"
  note: >-
    Both are fitted in the common space. probe_caught is whether EMPA sees 2% too little noise.
  metrics: [bas, bas_p_value, probe_caught]
  x: assessor.covariance
