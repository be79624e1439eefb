# @package _global_
# QPriv-VL's training settings, on its six data sets, with [our teacher and oracle](docs/reference/training.md#differences-from-the-paper).
# Give `sensitivity_data.root` and each `dataset.parts.NAME.root`, or leave a part out with `~dataset.parts.NAME`. The
# paper's models need `size=full vlm=llava`.

defaults:
  - override /task: train_dtp
  - override /dataset: mixed
  - _self_

dataset:
  parts:
    vqav2:
      _target_: bodhi_exp.data.vqa.coco_vqa.Vqav2
      root: ???
      subset: null
      split: official
      limit: ${sized:20,3000}
    okvqa:
      _target_: bodhi_exp.data.vqa.coco_vqa.OkVqa
      root: ???
      subset: null
      split: official
      limit: ${sized:20,3000}
    gqa:
      _target_: bodhi_exp.data.vqa.gqa.Gqa
      root: ???
      subset: null
      split: official
      limit: ${sized:20,3000}
    vqa_rad:
      _target_: bodhi_exp.data.vqa.medical.VqaRad
      root: ???
      subset: null
      split: official
      limit: ${sized:20,3000}
    slake:
      _target_: bodhi_exp.data.vqa.medical.Slake
      root: ???
      subset: null
      split: official
      limit: ${sized:20,3000}
    pathvqa:
      _target_: bodhi_exp.data.vqa.medical.PathVqa
      root: ???
      subset: null
      split: official
      limit: ${sized:20,3000}
task:
  text_encoder: ${sized:google/siglip-base-patch16-224,openai/clip-vit-large-patch14-336}
  head_masks: false
  head_pooling: 0.0
  borrowed_questions: 0
  off_topic: false
  epochs: 20
  batch_size: 128
  validation: 0.0
