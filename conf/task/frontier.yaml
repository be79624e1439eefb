# @package _global_
defaults:
  - /vlm: smolvlm
  - /plant: none
  - /paradigm: centralized  # decides where the attacks read the message
  - /sensitivity_data: coco
  - /codec: none  # measured by itself, and added to every defence that has no codec of its own
  - /redaction: none  # measured by itself, and added to every defence that has no redaction of its own
  - /schedule: small  # for the defences that are tuned
  - /lora: paper
  - override /backbone: auto  # choose one to attack it in place of the vlm
  - override /dataset: vqa_sample
  - override /mechanism: gaussian  # each defence sets its scale; a mechanism with no scale is measured by itself

# As in `task=attack`.
public_images: null
# The layer of a backbone that is sent: its name, or `middle`. `null` is the last.
layer: null
# A list of layers to compare, in place of `layer`.
layers: null
# How many seeds each row is measured with, counting up from `seed`.
seeds: 1
# The defences to compare: names from `task.defences`, or
# [built-in ones](docs/reference/defences.md#defences-by-name). `null` is all of `task.defences`.
compare: null
# The attacks: names from `task.attacks`, or `legibility` or `identity`. `null` is all of `task.attacks`.
against: null

pruning:
  _target_: bodhi_exp.attacks.defences.SharedPruner
  # The pruner that all trained policies share. With `null`, one is trained first, on `dataset` and
  # `sensitivity_data`.
  checkpoint: null
  # pruning.alpha, pruning.beta, pruning.diversity, pruning.bonus, pruning.text_encoder, pruning.patch_encoder: That
  # pruner's settings, as in [`pruning`](docs/reference/settings.md#pruning).
  alpha: 1.0
  beta: 1.0
  diversity: 0.5
  bonus: explained
  text_encoder: null
  patch_encoder: null

task:
  _target_: bodhi_exp.tasks.frontier.frontier
  # How many of each image's questions are asked: one, or with `size=full` all (`null`).
  questions_per_image: ${sized:1,null}
  # What a linear probe predicts from a backbone's messages, in place of answering questions: the largest annotated
  # `object` beside the concepts, an attribute of the data set such as `folder`, whether the `concepts` are shown,
  # or the `answer`. `auto` takes the first that the data allows.
  target: auto
  # As in `task=attack`.
  folds: 2
  # Questions that are answered together.
  batch_size: 32
  # If any defence is fine-tuned, this share of the images is kept for that, and no defence is scored on it.
  tuning_share: 0.5
  # On how many questions each client is timed, with no cache.
  timed_questions: 1

  # The attacks, by name. Each takes the keys of its option in [`attack`](docs/reference/settings.md#attack), as in
  # `+task.attacks.inversion.side=64`. `attribute` has `question=null` and `use_text=false` here.
  # `task.attacks.NAME=null` leaves one out.
  attacks:
    reidentify:
      _target_: bodhi_exp.attacks.reidentify.Reidentify
    inversion:
      _target_: bodhi_exp.attacks.inversion.Inversion
      effort: ${effort}
    attribute:  # it gets the same messages as the other attacks, and must not read their questions
      _target_: bodhi_exp.attacks.attribute.Attribute
      question: null
      use_text: false

  # The defences, by name, beside the undefended client. Each is a [`Defence`](docs/reference/python.md#defence).
  # `task.defences.NAME=null` leaves one out, and `task.defences.noise.noise=[1,4]` sets one's strengths.
  defences:
    # Prunes with `pruning=random`.
    random:
      _target_: bodhi_exp.attacks.defences.Defence
      pruning: {_target_: bodhi_exp.pruning.baselines.Random}
      keep: [0.6, 0.4, 0.25]
    # Prunes with `pruning=fixed`.
    fixed:
      _target_: bodhi_exp.attacks.defences.Defence
      pruning: {_target_: bodhi_exp.pruning.dtp.Fixed, _partial_: true}
      keep: [0.6, 0.4, 0.25]
    # Prunes with `pruning=divprune`.
    divprune:
      _target_: bodhi_exp.attacks.defences.Defence
      pruning: {_target_: bodhi_exp.pruning.peers.DivPrune}
      keep: [0.6, 0.4, 0.25]
    # Prunes with `pruning=dtp`.
    dtp:
      _target_: bodhi_exp.attacks.defences.Defence
      pruning: {_target_: bodhi_exp.pruning.dtp.Dtp, _partial_: true}
      keep: [0.6, 0.4, 0.25]
    # Prunes with `dtp` at `stage=before`.
    dtp_blanked:
      _target_: bodhi_exp.attacks.defences.Defence
      pruning: {_target_: bodhi_exp.pruning.dtp.Dtp, _partial_: true, stage: before}
      keep: [0.6, 0.4, 0.25]
    # Adds noise to all tokens.
    noise:
      _target_: bodhi_exp.attacks.defences.Defence
      noise: [0.5, 2, 8, 32]
    # Prunes with `dtp`, and adds noise to the rest.
    dtp_noise:
      _target_: bodhi_exp.attacks.defences.Defence
      pruning: {_target_: bodhi_exp.pruning.dtp.Dtp, _partial_: true}
      keep: [0.4]
      noise: [0.5, 2, 8]
