# @package _global_
defaults:
  - /vlm: smolvlm
  - /sensitivity_data: coco
  - override /dataset: vqa_sample

task:
  _target_: bodhi_exp.tasks.train_dtp.train_dtp
  # Above 1, also train one pruner without each fold of the images, so that every image can be pruned by one that
  # has not seen it.
  folds: 1
  # The frozen model that encodes the question: a SigLIP, a CLIP or a BERT sentence encoder.
  text_encoder: google/siglip-base-patch16-224
  # The frozen DINOv2 whose patches the head scores.
  patch_encoder: facebook/dinov2-small
  # The most training questions from each data set. `null` takes all.
  max_questions: 3000

  # Train the head on masks where an image has them. `false` uses only each image's label.
  head_masks: true
  # The share of an image's highest-scoring patches that its label supervises. 0 is the highest alone.
  head_pooling: 0.2
  # The head's passes over the labelled images. A small set gets more, to reach 100 steps.
  head_epochs: 15

  # How the VLM's decoder rates each token for the student: by its `attention`, or by the `gradient` of the answer's
  # loss.
  teacher: attention
  # The shares of tokens that are dropped on trial. The highest that leaves an answer as good is a target for the
  # student.
  oracle_ratios: [0.1, 0.2, 0.3, 0.5, 0.7]
  # How many questions from each data set get those trials. `null` takes all.
  oracle_questions: 500

  # Also train each image on this many questions about similar images, which shows the student what a question
  # changes.
  borrowed_questions: 8
  # Also teach the student to keep the fewest tokens for a question that needs no image.
  off_topic: true
  # task.epochs, task.batch_size, task.learning_rate: The student's training.
  epochs: 8
  batch_size: 32
  learning_rate: 3.0e-4
  # The share of images that is held out to choose the student's best epoch. 0 keeps the last.
  validation: 0.15
