# @package _global_
task:
  probe_factor: 0.98
  noise_to_feature: 1.0
  settings:
    shortfall: true

hydra:
  mode: MULTIRUN
  sweeper:
    params:
      dataset: ${sized:sample,coco}
      dataset.limit: ${sized:61,500}
      seed: ${sized:'range(5)','range(10)'}
      K: ${sized:4,'4,2,8'}
      assessor.covariance: diagonal,full

summary:
  title: "Diagonal against full covariance"
  note: >-
    Both are fitted in the common space, to noise as large as the features' spread.
  metrics: [empa_shortfall, bas]
  paired: true
  x: assessor.covariance
