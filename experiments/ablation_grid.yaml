# @package _global_
task:
  probe_factor: 0.98

hydra:
  mode: MULTIRUN
  sweeper:
    params:
      dataset: ${sized:sample,coco}
      dataset.limit: ${sized:61,500}
      epsilon: 0.1,0.01,0.001
      K: 2,4,8
      tau: 0.8,0.9,0.95
      seed: range(5)

summary:
  title: "The ablation grid"
  note: >-
    Correct noise passes whatever K and tau are. They change the groups' precision and recall, and whether EMPA
    sees 2% too little noise (probe_caught).
  metrics: [flagged, precision, recall, probe_caught, scale_ratio, bas]
  x: tau
