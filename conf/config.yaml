# docs/reference/settings.md describes every setting.
defaults:
  - _self_
  - dataset: sample
  - backbone: siglip
  - sensitivity: concepts
  - grouping: tda
  - mechanism: laplace
  - reference: auto
  - assessor: empa
  - task: audit
  - experiment: null
  - override hydra/sweeper: grid
  - override hydra/job_logging: none
  - override hydra/hydra_logging: none

# The noise, for both the mechanism (what is applied) and the reference (what is declared)
epsilon: 0.1
c: 1.0               # with calibration=ratio, the scale is c / epsilon
scale: null          # the scale outright, in place of epsilon; or a list, with one for each channel
clip_norm: null      # each vector's largest norm: L1 for Laplace, L2 for Gaussian
clip_scope: vector   # or image, which clips all of an image's noised vectors in a layer together
delta: null
calibration: auto    # ratio (c / epsilon) or analytic (from clip_norm, epsilon and delta); auto is analytic if you give those and no c
adjacency: replace   # a vector's neighbour is any other; or zero, for zeros, which halves the sensitivity

# What is sensitive
concepts: [person]   # free text, or the named set traffic
tau: 0.9
threshold: image     # tau is a quantile per image, a quantile over the dataset, or an absolute score
noise_on: auto       # where the audit adds noise: groups or annotations; auto is the groups, or synthetic data's marks
noise_space: features  # or pixels

# The audit
K: 4                 # mixture components
alpha: 0.05          # the significance level: the largest chance that correct noise is flagged
replicates: 99       # simulations of the declared noise, for the assessors' p-values
max_vectors: 512     # how many vectors of each layer the assessors sample
precision: null      # the format the noised values were rounded to; null detects it
grid: null           # the step of an even grid that they were rounded to; null detects it
tolerance: [0.0, 0.01]  # the shares of too little and of too much noise that are forgiven
min_group_coverage: 0.0  # flag the run if a smaller share of the sensitive groups' vectors got noise
fail_on_violation: false  # exit with status 1 unless the verdict is consistent, or if an attack finds a leak

# The run
vqa_split: auto      # or official: the default of dataset.split, for every VQA data set
seed: 0
device: auto
workdir: outputs
cache_limit_gb: 20.0
dry_run: false
force: false         # run a sweep's finished cells again, and start fine-tuning afresh
log_full_report: false  # send report.html, with its pictures, to MLflow
effort: standard     # or quick, or thorough: what the attacks that reconstruct or read may spend
size: small          # or full: the paper's size of a preset
objective: null      # the metric, or a list of them, for a sweeper such as Optuna's

hydra:
  run:
    dir: ${workdir}/runs/${now:%Y-%m-%d_%H-%M-%S}_${unique:}
  sweep:
    dir: ${workdir}/sweeps/${now:%Y-%m-%d_%H-%M-%S}_${unique:}
    subdir: cell${padded:${hydra.job.num}}
  output_subdir: null
  callbacks:
    bodhi_exp:
      _target_: bodhi_exp.app.command.Hooks
  job:
    name: bodhi-exp
    chdir: false
  help:
    template: |
      bodhi-exp: find out what the visual features that leave a device give away.

        bodhi-exp                                        audit the built-in photographs
        bodhi-exp dataset=folder dataset.root=DIR        audit your own
        bodhi-exp dataset=arrays dataset.clean=a.npz dataset.observed=b.npz epsilon=0.1
        bodhi-exp mechanism=reused_seed                  see a faulty pipeline caught
        bodhi-exp task=audit_mechanism clip_norm=1 delta=0 epsilon=1   test a mechanism as a black box
        bodhi-exp -m epsilon=0.1,0.01 K=2,4 seed=0,1,2   sweep; run it again to resume
        bodhi-exp experiment=ablation_grid               run a preset
        bodhi-exp task=extract dataset=folder dataset.root=DIR   fill the cache for later runs
        bodhi-exp task=train_dtp                         train a token pruner
        bodhi-exp task=prune pruning=dtp pruning.checkpoint=DIR
        bodhi-exp task=finetune paradigm=split           tune LoRA between a server and five clients
        bodhi-exp task=attack attack=reidentify pruning=random
        bodhi-exp task=attack attack=readout plant=code   can the server read a planted code?
        bodhi-exp task=attack backbone=dinov2 codec=int4  attack another encoder
        bodhi-exp experiment=frontier                    prune, add noise, or both?
        bodhi-exp --rerun FOLDER seed=1                  run an old run again, with changes
        bodhi-exp task=ui                                open the dashboard

      Choose one option in any group, as group=option:

      $APP_CONFIG_GROUPS
      Common settings, as key=value: epsilon, K, tau, concepts, seed, device, workdir, dry_run, fail_on_violation.
      --cfg job prints every setting of a command. --config-dir DIR adds your own components.
      Exit status: 1 for a violation or a leak under fail_on_violation, 2 for a mistake, 3 for a crash.
