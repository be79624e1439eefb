# @package _global_
noise_space: pixels
c: 0.002
replicates: ${sized:19,99}
task:
  pixel_images: ${sized:2,32}

hydra:
  mode: MULTIRUN
  sweeper:
    params:
      dataset: ${sized:sample,coco}
      dataset.limit: ${sized:8,500}
      epsilon: 0.1,0.03,0.01
      seed: ${sized:0,'range(5)'}

summary:
  title: "Figure 6: the error in the estimated budget"
  note: >-
    Laplace noise on pixels, with c = 0.002 so that they do not saturate. Errors are relative, and undefined where
    an indicator stops responding. The paper uses COCO. Any other model or data here is a stand-in.
  metrics: [epsilon_error, psnr_epsilon_error, sift_epsilon_error]
  x: epsilon
  data: coco
  reason: >-
    The paper does not say how PSNR and SIFT give a budget. Here each indicator is read off its own simulated
    curve. PSNR measures the pixel noise directly, so it need not do worse than the features do. The noise goes on
    the top layer's group, which BUA and TDA share, so one curve serves both.
