# @package _global_
task:
  tradeoff: true
  tradeoff_effort: ${effort}
effort: ${sized:quick,standard}
replicates: 0

hydra:
  mode: MULTIRUN
  sweeper:
    params:
      dataset: ${sized:sample,coco}
      dataset.limit: ${sized:61,200}
      tau: 0.1,0.5,0.8,0.9
      epsilon: 100,10,3,1,0.3,0.01
      seed: ${sized:'range(2)','range(5)'}

summary:
  title: "Leakage against utility"
  note: >-
    The noise has a scale of 1 / epsilon, and goes on the patches above the quantile tau. Leakage is how like the
    annotated region its reconstruction is, how many printed digits are read, and whether the region's presence can be
    told. Utility is naming the other objects.
  metrics:
    [likeness_region, digits, utility, likeness_region_baseline, likeness_region_undefended, digits_baseline,
     digits_undefended, utility_baseline, utility_undefended, likeness, psnr_region, auc, annotated_clean_share]
  tradeoff: [likeness_region, utility]
  x: epsilon
