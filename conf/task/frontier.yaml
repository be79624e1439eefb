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

public_images: null  # a folder on which a codec, a denoiser or your own stage is fitted; null is the built-in photographs
layer: null  # the layer of a backbone that is sent: its name, or middle; null is the last
layers: null  # a list of them, in place of layer
seeds: 1  # how many seeds each row is measured with, counting up from seed
compare: null  # the defences, as in [int4,ocr,noise,ocr+int4]: those below, or built-in names; null is all those below
against: null  # the attacks, as in [legibility,inversion]: those below, or built-in ones; null is all those below

pruning:
  _target_: bodhi_exp.attacks.defences.SharedPruner
  checkpoint: null  # null first trains a pruner on dataset and sensitivity_data, with each fold held out in turn
  alpha: 1.0
  beta: 1.0
  diversity: 0.5
  bonus: explained
  text_encoder: null
  patch_encoder: null

task:
  _target_: bodhi_exp.tasks.frontier.frontier
  questions_per_image: ${sized:1,null}
  target: auto  # what a backbone's linear probe predicts: object, concepts, answer, folder or the data set's own attribute
  folds: 2
  batch_size: 32
  tuning_share: 0.5  # if a defence is tuned, this share of the images is kept for that, and no setting is scored on it
  timed_questions: 1  # how many questions each client is timed on, with no cache

  attacks:  # null leaves one out
    reidentify:
      _target_: bodhi_exp.attacks.reidentify.Reidentify
    inversion:
      _target_: bodhi_exp.attacks.inversion.Inversion
      effort: ${effort}
    attribute:  # it gets the same messages as the other attacks, and must not read their questions
      _target_: bodhi_exp.attacks.attribute.Attribute
      question: null
      use_text: false

  defences:  # compared with the undefended client; null leaves one out
    random:
      _target_: bodhi_exp.attacks.defences.Defence
      pruning: {_target_: bodhi_exp.pruning.baselines.Random}
      keep: [0.6, 0.4, 0.25]
    fixed:
      _target_: bodhi_exp.attacks.defences.Defence
      pruning: {_target_: bodhi_exp.pruning.dtp.Fixed, _partial_: true}
      keep: [0.6, 0.4, 0.25]
    divprune:
      _target_: bodhi_exp.attacks.defences.Defence
      pruning: {_target_: bodhi_exp.pruning.peers.DivPrune}
      keep: [0.6, 0.4, 0.25]
    dtp:
      _target_: bodhi_exp.attacks.defences.Defence
      pruning: {_target_: bodhi_exp.pruning.dtp.Dtp, _partial_: true}
      keep: [0.6, 0.4, 0.25]  # shares of the tokens
    dtp_blanked:
      _target_: bodhi_exp.attacks.defences.Defence
      pruning: {_target_: bodhi_exp.pruning.dtp.Dtp, _partial_: true, stage: before}
      keep: [0.6, 0.4, 0.25]
    noise:
      _target_: bodhi_exp.attacks.defences.Defence
      noise: [0.5, 2, 8, 32]  # standard deviations, as multiples of the visual tokens' own
    dtp_noise:
      _target_: bodhi_exp.attacks.defences.Defence
      pruning: {_target_: bodhi_exp.pruning.dtp.Dtp, _partial_: true}
      keep: [0.4]
      noise: [0.5, 2, 8]
