# @package _global_
defaults:
  - /vlm: smolvlm
  - /sensitivity_data: coco
  - override /dataset: vqa_sample

task:
  _target_: bodhi_exp.tasks.train_dtp.train_dtp
  folds: 1  # above 1, also train one predictor without each fold, so that every image can be scored
  text_encoder: google/siglip-base-patch16-224  # a SigLIP, a CLIP, or a BERT sentence encoder
  patch_encoder: facebook/dinov2-small
  max_questions: 3000  # the most questions from each data set

  # The sensitivity head
  head_masks: true  # learn from masks where there are any, else from image labels
  head_pooling: 0.2  # the share of top patches that an image label supervises; 0 is the maximum alone
  head_epochs: 15

  # The training targets: the decoder's rating of each token, and the share that can be dropped without harm
  teacher: attention  # or gradient
  oracle_ratios: [0.1, 0.2, 0.3, 0.5, 0.7]
  oracle_questions: 500  # the most questions from each data set

  # The student, which learns those targets
  borrowed_questions: 8  # also train each image on this many questions about similar images
  off_topic: true  # also teach it to send the fewest tokens for a question that needs no image
  epochs: 8
  batch_size: 32
  learning_rate: 3.0e-4
  validation: 0.15  # the share of images that chooses the best epoch; 0 keeps the last
