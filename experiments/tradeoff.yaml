# @package _global_
task:
  tradeoff: true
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
    The noise has a scale of 1 / epsilon, and goes on the patches above the quantile tau. Leakage is how well the
    annotated region is reconstructed, and whether its presence can be told. Utility is naming the other objects.
  metrics:
    [psnr_region, psnr_region_baseline, psnr_region_undefended, utility, utility_baseline, utility_undefended, auc,
     annotated_clean_share]
  tradeoff: [psnr_region, utility]
  x: epsilon
