"""The small runs that each release's archive holds. Paths are relative to the archive's root."""

MODEL = [
    "vlm=llava",
    "vlm.name=models/llava",
    "vlm.dtype=float32",
    "vlm.instruction=''",
    "vlm.max_new_tokens=2",
    # The first two releases had neither setting, and ran like this.
    "vlm.system_prompt=''",
    "vlm.aspect=stretch",
]
DATA = ["dataset=vqa_table", "dataset.root=data/questions.csv"]
ENCODERS = {"text_encoder": "models/clip", "patch_encoder": "models/dinov2"}
DTP = ["pruning=dtp", "pruning.checkpoint=runs/pruner", *(f"pruning.{k}={v}" for k, v in ENCODERS.items())]
NOISE = ["mechanism=gaussian", "scale=0.05", "clip_norm=3"]
PCA = ["codec=pca", "codec.bits=8", "codec.trainable=true"]
TUNING = [
    "task=finetune", *MODEL, *DATA, "task.channel=in_process", "schedule.rounds=2", "schedule.steps=2",
    "schedule.batch_size=2", "schedule.learning_rate=0.01", "lora.rank=2", "task.round_questions=2",
]  # fmt: skip
SWEEP = ["-m", "dataset=synthetic", "epsilon=0.1,1", "seed=0,1", "replicates=19"]
SAVED = (
    "import bodhi_exp, torch; torch.manual_seed(0); "
    "bodhi_exp.measure_leakage(torch.nn.Conv2d(3, 4, 4, 4), 'data/labels', attacks='reidentify', size=16).save('saved')"
)

# The first release had no codecs, so its archive lacks "projected".
RUNS = {
    "audit": ["backbone.name=models/siglip", "dataset.limit=3", "replicates=19", "seed=3"],
    "pruner": [
        "task=train_dtp", *MODEL, *DATA, "sensitivity_data=folders", "sensitivity_data.root=data/labels",
        *(f"task.{k}={v}" for k, v in ENCODERS.items()), "task.epochs=2", "task.oracle_questions=4",
    ],
    "prune": ["task=prune", *MODEL, *DATA, *DTP, "dataset.split=all", "task.timed_questions=0"],
    "split": [*TUNING, *DTP, *NOISE, "paradigm=split", "paradigm.clients=2", "task.record=true"],
    "u_shaped": [*TUNING, *NOISE, "task.noise_at=cut", "paradigm=u_shaped", "paradigm.clients=1"],
    "federated": [*TUNING, "pruning=random", "paradigm=federated", "paradigm.clients=2"],
    "recording_audit": ["dataset=recording", "dataset.root=runs/split", *NOISE, "replicates=0"],
    "membership": ["task=attack", "attack=membership", *MODEL, *DATA, "pruning=random", "adapter=runs/federated"],
    "projected": [
        *TUNING, *PCA, "paradigm=split", "paradigm.clients=1", "paradigm.adapter_bits=4", "task.record=true",
    ],
}  # fmt: skip
