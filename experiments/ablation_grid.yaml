# @package _global_
# The Bodhi VLM paper's ablation grid: 135 audits over `epsilon`, `tau`, `K` and five seeds.

task:
  probe_factor: 0.98
  tradeoff: true
  settings:
    shortfall: true

hydra:
  mode: MULTIRUN
  sweeper:
    params:
      dataset: ${sized:sample,coco}
      dataset.limit: ${sized:61,500}
      epsilon: 0.1,0.01,0.001
      tau: 0.8,0.9,0.95
      seed: range(5)
      K: 2,4,8  # last, so that its cells share one pass over the features

summary:
  title: "The ablation grid"
  note: >-
    These are the paper's axes. experiment=tradeoff has budgets from harmless to overwhelming.
  metrics:
    [annotated_clean_share, annotated_clean_share_baseline, psnr_region, psnr_region_baseline, psnr_region_undefended,
     utility, utility_baseline, utility_undefended, empa_shortfall, flagged]
  x: tau
