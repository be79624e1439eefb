# Accuracy against tokens for every policy. Give pruning.checkpoint, dataset and dataset.root.
defaults:
  - override /task: prune
  - override /pruning: dtp
  - _self_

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
      text_encoder: ${pruning.text_encoder}
      patch_encoder: ${pruning.patch_encoder}
    uniform:
      _target_: bodhi_exp.pruning.baselines.Uniform
    divprune:
      _target_: bodhi_exp.pruning.peers.DivPrune
    cdpruner:
      _target_: bodhi_exp.pruning.peers.CdPruner
    visionzip:
      _target_: bodhi_exp.pruning.peers.VisionZip
