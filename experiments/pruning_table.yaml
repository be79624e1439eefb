# @package _global_
# Accuracy against tokens for every policy. Give `pruning.checkpoint`, `dataset` and `dataset.root`.

defaults:
  - override /task: prune
  - override /pruning: dtp
  - _self_

vqa_split: official
dataset:
  limit: ${sized:400,null}
task:
  budgets: ${sized:[],[0.25,0.6]}
  peers:
    fixed:
      _target_: bodhi_exp.pruning.dtp.Fixed
      checkpoint: ${pruning.checkpoint}
      alpha: ${pruning.alpha}
      beta: ${pruning.beta}
      diversity: ${pruning.diversity}
      bonus: ${pruning.bonus}
      text_encoder: ${pruning.text_encoder}
      patch_encoder: ${pruning.patch_encoder}
    uniform:
      _target_: bodhi_exp.pruning.baselines.Uniform
    divprune:
      _target_: bodhi_exp.pruning.peers.DivPrune
    mmtok:
      _target_: bodhi_exp.pruning.peers.MmTok
    cdpruner:
      _target_: bodhi_exp.pruning.peers.CdPruner
      text_encoder: null  # see conf/pruning/cdpruner.yaml
    visionzip:
      _target_: bodhi_exp.pruning.peers.VisionZip
      adapted: null

summary:
  title: "QPriv-VL: accuracy and tokens with DTP"
  data: vqav2
  pruner: true
  reason: >-
    The paper's figures are for a tuned LLaVA-1.5-7B over six data sets. Ours are for an untuned model, at a budget of
    40%, on held-out images. The cell's own report has every peer.
  paper:
    - {label: "Share of tokens kept", metric: kept_fraction, value: "about 0.40"}
    - {label: "Accuracy over the unpruned model's", metric: retained, value: "a few points below 1"}
    - {label: "Sensitivity exclusion ratio", metric: sensitivity_exclusion_ratio, value: "1.20 ± 0.18"}
