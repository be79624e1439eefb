# `make docs` writes docs/reference/settings.md from the comments in this folder.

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

# The declared budget, from which `calibration` derives the noise's scale. Smaller means more noise.
epsilon: 0.1
# With `calibration=ratio`, the scale is `c / epsilon`.
c: 1.0
# The scale itself, in place of `epsilon`: b for Laplace noise, sigma for Gaussian noise. A list gives one for each
# channel.
scale: null
# Before the noise, shrink each vector to at most this norm: L1 for Laplace noise, L2 for Gaussian noise. `null`
# does not clip.
clip_norm: null
# `vector` clips each vector by itself. `image` clips all of an image's noised vectors in a layer together.
clip_scope: vector
# The delta of an (epsilon, delta) budget. It may be 0 for Laplace noise.
delta: null
# `ratio` takes `c / epsilon`, as the paper does. `analytic` derives the scale from `clip_norm`, `epsilon` and
# `delta`, by the Laplace or the analytic Gaussian mechanism. `auto` is `analytic` if you give `clip_norm` and
# `delta` and no `c`, and otherwise `ratio`.
calibration: auto
# Which inputs count as neighbours. `replace`: a vector and any other, so the sensitivity is twice `clip_norm`.
# `zero`: a vector and zeros, so it is `clip_norm`.
adjacency: replace

# The things to protect, in words. `traffic` stands for person, car, truck and bus. A `plant` changes the default to
# `[secret]`.
concepts: [person]
# The threshold on a feature vector's sensitivity score, between 0 and 1. As a quantile, 0.9 marks the top tenth.
tau: 0.9
# What `tau` is, in each layer: a quantile of each `image`, a quantile of the whole `dataset`, or an `absolute`
# score.
threshold: image
# Where an audit adds its noise: on the `groups` that `grouping` finds, or on the data set's `annotations`. `auto`
# is the groups for images, and the marked vectors for synthetic features.
noise_on: auto
# Whether an audit adds its noise to the `features` or, before the backbone, to the `pixels`.
noise_space: features

# The number of components in EMPA's mixtures.
K: 4
# The significance level: the largest chance that correct noise is flagged. The pruner's weight is `pruning.alpha`.
alpha: 0.05
# How many simulations of the declared noise give the assessors their p-values. 0 skips the p-values.
replicates: 99
# How many sensitive vectors of each layer the assessors sample. The verdict on features uses all vectors.
max_vectors: 512
# The format that the noised values were rounded to: `float8_e5m2`, `float8_e4m3fn`, `bfloat16`, `float16`,
# `float32` or `float64`. `null` detects it.
precision: null
# The widest step of any even grid that they were rounded to, as by integer quantisation. `null` detects it.
grid: null
# The shares of too little and of too much noise that are forgiven, or one share for both.
tolerance: [0.0, 0.01]
# The verdict is `under_noised` if a smaller share of the vectors in the sensitive groups was chosen for noise.
min_group_coverage: 0.0
# Exit with status 1 if an audit's verdict is not `consistent`, a black-box test's is `violated`, or `task=attack`
# concludes `leaks`.
fail_on_violation: false

# The default of `dataset.split` for the VQA benchmarks and `vqa_table`: `auto` or `official`.
vqa_split: auto
# Decides every random draw.
seed: 0
# Where models run, such as `cpu`, `cuda:1` or `mps`. `auto` tries CUDA, then Apple's MPS, then the CPU.
device: auto
# The folder that holds the runs, the sweeps, the cache and MLflow's database.
workdir: outputs
# The largest size of the cache, in gigabytes.
cache_limit_gb: 20.0
# Check the settings and the data, estimate the memory where the task can, and stop.
dry_run: false
# Run a sweep's finished cells again, and start fine-tuning afresh in place of resuming. A cell is one run of a
# sweep.
force: false
# Also send MLflow `report.html`, which holds pictures from the data set.
log_full_report: false
# `quick`, `standard` or `thorough`:
# [what the attacks that reconstruct or read may spend](docs/reference/attacks.md#effort).
effort: standard
# Runs a preset at its `small` size or at the paper's `full` size.
size: small
# The [metric](docs/reference/metrics.md), or a list of them, that a sweeper such as Optuna's optimises.
objective: null

# +summary.title: The summary's title. `null` takes the sweep's name.

# +summary.note: A remark to show with the results.

# +summary.metrics: The metrics to tabulate and plot. Empty takes those that the task prints.

# +summary.x: The setting along the plots' horizontal axis.

# +summary.over: The settings that are repetitions, and are averaged over.

# +summary.tradeoff: Two metrics to plot against each other, the horizontal one first.

# +summary.paired: Also give each setting's change from the first, paired by repetition.

# +summary.curves: The [curves](docs/reference/metrics.md#curves-in-mlflow) to plot, such as `image/deviation`.

# +summary.pictures: The first cell's charts to show, by file name without `.png`.

# +summary.data: The real data that `task=reproduce` passes to this preset: `coco`, `mot`, `vqav2` or `vqa_rad`.

# +summary.pruner: Whether `task=reproduce` also passes it a trained pruner.

# +summary.paper: The paper's figures to put beside ours. Each has a `label`, a `metric`, a `value`, and in `where`
# the settings of the matching cells. With `about`, ours is the root mean square of the metric's difference from
# that other metric.

# +summary.reason: Why our figures may differ from the paper's. `task=reproduce` runs the presets that have one.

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
        bodhi-exp task=frontier backbone=dinov2 'compare=[int4,pca]' effort=quick   compare defences
        bodhi-exp experiment=frontier                    prune, add noise, or both?
        bodhi-exp --rerun FOLDER seed=1                  run an old run again, with changes
        bodhi-exp task=ui                                open the dashboard

      Choose one option in any group, as group=option:

      $APP_CONFIG_GROUPS
      Common settings, as key=value: epsilon, K, tau, concepts, effort, seed, device, workdir, dry_run.
      --cfg job prints every setting of a command. --config-dir DIR adds your own components.
      Exit status: 1 if fail_on_violation=true or worse_than=FOLDER trips, 2 for a mistake, 3 for a crash.
