# @package _global_
# QPriv-VL's membership result, which infers whether a question is yes/no. Give `pruning.checkpoint`, `dataset` and
# `dataset.root`.

defaults:
  - override /task: attack
  - override /attack: attribute
  - _self_

vqa_split: official
dataset:
  limit: ${sized:60,null}
attack:
  attribute: yes_no
  question: null

summary:
  title: "QPriv-VL: the paper's MIA result, which infers whether a question is yes/no"
  note: Where works_undefended is 0, the attack fails with no defence too, so there is no conclusion about any.
  metrics: [balanced_accuracy, auc, auc_question_only, works, works_undefended]
  x: pruning
  data: vqa_rad
  pruner: true
  reason: >-
    The paper's attribute is about the question, whose words give it away and are never pruned. So the attack is no
    measure of what the image leaks, and we count it as working only if it beats the question alone.
  paper:
    - {label: "Accuracy (ours is balanced), no pruning", metric: balanced_accuracy, value: "0.99", where: {pruning: none}}
    - {label: "Accuracy, DTP", metric: balanced_accuracy, value: "0.76 to 0.79", where: {pruning: dtp}}
    - {label: "AUC from the question alone", metric: auc_question_only, value: "not given", where: {pruning: none}}
    - {label: "1 if it works undefended; with 0, no conclusion", metric: works, value: "not given", where: {pruning: none}}

hydra:
  mode: MULTIRUN
  sweeper:
    params:
      vlm: ${sized:smolvlm,llava}
      paradigm: ${sized:split,'split,u_shaped'}
      pruning: ${sized:'none,dtp','none,fixed,dtp'}
