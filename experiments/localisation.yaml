# @package _global_
replicates: 0

hydra:
  mode: MULTIRUN
  sweeper:
    params:
      dataset: ${sized:sample,coco}
      dataset.limit: ${sized:61,500}
      backbone: ${sized:'siglip,detr,dinov2,timm,blip,smolvlm','siglip,detr,dinov2,timm,blip,smolvlm,clip,llava'}
      grouping: random,bua,tda,both

summary:
  title: "Localisation by backbone and grouping"
  note: >-
    Patch AUROC, precision and recall against the annotations, as means over layers.
  metrics:
    [localization_auroc, localization_auroc_own, localization_auroc_top_copy, localization_auroc_centre, precision, recall]
  x: backbone
