"""Every setting is used, refused or named in a warning. The oracles are what a task is given, and what it gives."""

import re
from dataclasses import dataclass
from functools import cache

import pandas as pd
import pytest
from hydra.core.global_hydra import GlobalHydra
from hydra.core.hydra_config import HydraConfig
from safetensors.torch import load_file

from bodhi_exp.app.config.job import build_job
from bodhi_exp.app.config.overrides import expand, without_hydra
from bodhi_exp.app.config.sources import CONF, presets, read_config
from bodhi_exp.app.config.usage import complaints
from bodhi_exp.app.main import run
from bodhi_exp.core.errors import InputError
from bodhi_exp.core.identity import describe
from bodhi_exp.reporting.page import Page
from bodhi_exp.tasks.base import Outcome, Task
from tests.app.reads import watch_every_setting
from tests.training.small import on_disk

QUICK = ["dataset=synthetic", "replicates=0"]
CHANGES = {
    "epsilon": 0.5, "c": 2, "scale": 10.0001, "clip_norm": 3, "delta": 0.001, "calibration": "analytic",
    "adjacency": "zero", "clip_scope": "image", "grid": 0.1, "tolerance": 0.1,
    "concepts": "[other]", "tau": 0.5, "threshold": "dataset", "noise_on": "groups",
    "noise_space": "pixels", "K": 2, "alpha": 0.2, "replicates": 49, "max_vectors": 16, "precision": "bfloat16",
    "min_group_coverage": 1.0, "fail_on_violation": "true", "seed": 1, "size": "full", "objective": "bytes",
    "effort": "quick",
    "force": "true", "dataset": "vqa_sample", "backbone": "dinov2", "sensitivity": "annotations", "grouping": "random",
    "mechanism": "truncated", "reference": "gaussian", "assessor": "mmd", "vqa_split": "official",
}  # fmt: skip
OF_THE_APP = {"workdir", "device", "cache_limit_gb", "dry_run", "log_full_report", "task", "experiment"}


def test_the_walk_knows_every_setting_and_every_task():
    defaults = dict(read_config(CONF / "config.yaml"))
    groups = {key for entry in defaults.pop("defaults")[1:] for key in entry if "/" not in key}
    assert defaults.keys() - {"hydra"} | groups == CHANGES.keys() | OF_THE_APP
    assert {path.stem for path in (CONF / "task").glob("*.yaml")} == {*EXPERIMENTS, *HOUSEKEEPING}


EXPERIMENTS = (
    "audit",
    "audit_mechanism",
    "calibration",
    "prune",
    "train_dtp",
    "finetune",
    "attack",
    "frontier",
    "extract",
)
HOUSEKEEPING = ("cache", "upload", "report", "reproduce", "ui")


@pytest.fixture
def job_of(compose):
    """Return a function from overrides, and further plain values, to a job or to None if it is refused."""
    built, composed = {}, cache(lambda *overrides: compose(list(overrides)))

    def build(overrides, values=()):
        HydraConfig.instance().set_config(whole := composed(*overrides))
        config = without_hydra(whole)
        config.merge_with_dotlist(list(values))
        try:
            return build_job(config, built)
        except InputError:
            return None
        finally:
            HydraConfig.instance().cfg = None

    return build


def warnings_of(job):
    return {message.split()[0] for message in complaints(job.given, [job.usage])[1]}


@pytest.fixture
def no_downloads(monkeypatch, tmp_path_factory):
    """Give a model that is named but never run empty files: its fingerprint would download its weights."""
    empty = tmp_path_factory.mktemp("hub")
    (empty / "config.json").write_text("{}")
    (empty / "model.safetensors").touch()
    monkeypatch.setattr("bodhi_exp.core.hub._snapshot", lambda name: empty)


def arguments(job):
    """What decides the task's result."""
    seed = job.settings.seed if job.tracked else None
    return describe([job.task.inputs(), getattr(job.task, "force", None), seed])


@pytest.fixture
def command(task, tmp_path_factory, small_siglip, pruner_options):
    small = on_disk(tmp_path_factory, 24, is_asked=task not in ("attack", "extract"))
    others = ("random", "fixed", "divprune", "dtp", "dtp_blanked", "dtp_noise")
    options = {
        "audit": [*small_siglip[1:], "noise_on=annotations"],
        "audit_mechanism": ["task.trials=100"],
        "calibration": ["task.trials=4", "assessor=rmse", "alpha=0.4", "replicates=4", "dataset.limit=2"],
        "prune": [*small, "pruning=random", "task.timed_questions=0", "task.examples=0"],
        "train_dtp": [*small, *pruner_options("task"), "task.epochs=1", "task.oracle_questions=2"],
        "finetune": [*small, "schedule.rounds=1", "schedule.steps=1", "task.round_questions=0"],
        "attack": [*small, "pruning=random"],
        "extract": small,
        "frontier": [
            *small, *(f"task.defences.{name}=null" for name in others), "task.defences.noise.noise=[2]",
            "task.attacks.inversion=null", "task.attacks.attribute=null",
        ],
    }  # fmt: skip
    return [f"task={task}", *options.get(task, [])]


def outcome(result):
    """All that a run gave, but for its times and places."""
    volatile = re.compile(r"_ms$|seconds|^adapter$|^checkpoint$|^images_(encoded|scored|grouped)$|^encoded$")
    tables = {path.name: pd.read_csv(path) for path in result.folder.glob("*.csv")}
    return (
        result.status,
        {name: value for name, value in result.metrics.items() if not volatile.search(name)},
        {name: t[[c for c in t if not volatile.search(c)]].to_csv() for name, t in tables.items()},
        {path.name: describe(load_file(path)) for path in result.folder.glob("[ac]*/*.safetensors")},
    )


@pytest.mark.parametrize("task", [*EXPERIMENTS, *HOUSEKEEPING])
@pytest.mark.usefixtures("no_downloads", "fewer_conditions")
def test_every_setting_reaches_the_task_or_is_refused_or_is_named(
    task, command, job_of, bodhi, small_siglip, capsys, monkeypatch
):
    plain, idle = job_of(command), []
    assert not warnings_of(plain)
    for name, value in CHANGES.items():
        change = f"{name}={value}"
        if (CONF / name).is_dir():
            others = [word for word in command if not word.startswith((f"{name}.", f"{name}="))]
            job = job_of([*others, change.replace("=gaussian", "=laplace") if task == "frontier" else change])
        else:
            job = job_of(command, [change])
        if job and name in warnings_of(job):
            assert name not in job.parameters()
            idle.append(change)
        elif job and not (name == "size" and "${sized" in str(job.raw) and job.config != plain.config):
            assert arguments(job) != arguments(plain), f"{change} is ignored without a word"
    assert len(idle) >= 5
    if task in EXPERIMENTS:  # and those that it calls unused really are
        GlobalHydra.instance().clear()
        capsys.readouterr()
        command += small_siglip[:1] * (task in ("audit", "calibration"))
        with monkeypatch.context() as patch:
            unread = watch_every_setting(patch)
            first = bodhi(*command)
        assert not unread
        second = bodhi(*command, *idle)
        assert outcome(first) == outcome(second) and "Warning" not in first.output
        assert all(f"Warning: {change.partition('=')[0]} is not used" in second.output for change in idle)
        logged = [
            one.data.params for one in bodhi.store.search("") if "mlflow.parentRunId" not in one.data.tags
        ]
        assert len(logged) == 2 and logged[0] == logged[1]


@pytest.mark.parametrize(
    ("words", "advice"),
    [
        (["-m", "task=attack", "epsilon=0.01,1,100"], "add mechanism="),
        (["task=finetune", "scale=100"], "add mechanism="),
        (["task=prune", "clip_norm=1"], "add mechanism="),
        (["-m", "task=attack", "mechanism=none", "epsilon=1,2"], "add mechanism="),
        ([*QUICK, "scale=1", "mechanism.epsilon=100"], "scale=1 takes its place"),
        ([*QUICK, "scale=1", "epsilon=100"], "scale=1 takes its place"),
    ],
)
def test_a_setting_that_would_mislead_is_refused(bodhi, words, advice):
    result = bodhi(*words)
    assert result.status == 2 and advice in result.output and not result.folder.exists()


def test_a_sweep_that_names_its_control_runs_and_the_control_logs_no_epsilon(bodhi, tmp_path_factory):
    grid = [
        "-m",
        "task=attack",
        *on_disk(tmp_path_factory, 24, is_asked=False),
        "mechanism=none,gaussian",
        "epsilon=1e-4",
    ]
    result = bodhi(*grid, "fail_on_violation=true")
    assert result.status == 1 and "Warning" not in result.output  # the control leaks
    cells = {one.data.params["mechanism"]: one.data for one in bodhi.store.search("metrics.top1 >= 0")}
    assert "epsilon" not in cells["none"].params and cells["gaussian"].params["epsilon"] == "0.0001"
    assert [cells[name].tags["bodhi.violation"] for name in ("none", "gaussian")] == ["1", "0"]


@pytest.mark.parametrize(
    ("words", "named"),
    [
        (["dataset=synthetic", "backbone=dinov2", "tau=0.5"], {"backbone", "tau"}),
        (["task=attack", "lora.rank=2", "task.noise_at=cut"], {"lora.rank", "task.noise_at"}),
        (["task=attack", "backbone=dinov2", "vlm.dtype=float16"], {"vlm.dtype"}),
        (["task=attack", "attack=fsha", "schedule.rounds=9", "schedule.batch_size=2"], {"schedule.rounds"}),
        (["task=finetune", "task.timeout=5"], {"task.timeout"}),
        (["task=finetune", "paradigm=centralized", "+paradigm.clients=3"], {"paradigm.clients"}),
        (["task=attack", "pruning=none", "+pruning.stage=before"], {"pruning.stage"}),
        (["reference=none", "+reference.family=gaussian"], {"reference.family"}),
        (["task=frontier", "reference=none", "+reference.family=gaussian"], {"reference.family"}),
        (["task=attack", "mechanism=gaussian", "task.denoise=true"], {"task.denoise"}),
        (
            ["task=attack", "attack=fsha", "mechanism=gaussian", "task.noise_at=cut", "task.denoise=true"],
            set(),
        ),
        (["dataset=synthetic", "min_group_coverage=0.5"], {"min_group_coverage"}),
        (["task=calibration", "+task.settings.max_vectors=200"], {"task.settings.max_vectors"}),
        (["sensitivity.fallback.name=other"], {"sensitivity.fallback.name"}),
        (["backbone=dinov2", "sensitivity.fallback.name=other"], set()),
        (["grouping.mdav=false", "grouping.k=3", "task.pixel_images=2"], {"grouping.k", "task.pixel_images"}),
    ],
)
def test_a_setting_that_others_leave_idle_is_named(job_of, words, named):
    assert warnings_of(job_of(words)) == named


@pytest.mark.parametrize("task", ["prune", "attack", "frontier"])
def test_concepts_are_idle_without_annotations_unless_a_detector_takes_them(job_of, tmp_path_factory, task):
    words = [f"task={task}", *on_disk(tmp_path_factory, 24, is_asked=task != "attack"), "concepts=[car]"]
    words += [
        f"task.defences.{name}=null"
        for name in ("fixed", "dtp", "dtp_blanked", "dtp_noise")
        if task == "frontier"
    ]
    assert warnings_of(job_of(words)) == {"concepts"}
    assert not warnings_of(job_of([*words, "redaction=detector"]))


@dataclass(frozen=True, kw_only=True)
class Forgetful(Task):
    """A user's task, which declares nothing, and reads `tau` only if it is `careful`."""

    tau: float
    careful: bool = False

    def run(self, context):
        return Outcome({"tau": self.tau if self.careful else 0.0}, Page("", []))


@pytest.mark.parametrize("careful", [False, True])
def test_a_setting_that_nobody_declared_idle_is_named_after_the_run(bodhi, careful):
    task = ["task=cache", "~task.clear", f"task._target_={__name__}.Forgetful", f"+task.careful={careful}"]
    result = bodhi(*task, "tau=0.5")
    assert result.metrics["tau"] == (0.5 if careful else 0)
    assert ("tau is not used: nothing in this run read it" in result.output) != careful
    assert "careful is not used" not in result.output


def test_a_built_in_setting_that_no_list_names_is_named_too(bodhi, tmp_path_factory):
    words = ["task=attack", "attack=fora", "attack.steps=0", "attack.side=16", *on_disk(tmp_path_factory, 24)]
    output = bodhi(*words, "vlm.max_new_tokens=3").output
    assert re.findall(r"(\S+) is not used: nothing", output) == ["vlm.max_new_tokens"]


def test_a_setting_whose_work_comes_from_the_cache_is_not_called_unused(bodhi, model_folder):
    words = ["task=extract", "backbone=dinov2", f"backbone.name={model_folder('dinov2')}", "backbone.size=32"]
    cold, warm = (bodhi(*words, "dataset=sample", "dataset.limit=2") for _ in range(2))
    assert (cold.metrics["encoded"], warm.metrics["encoded"]) == (2, 0)
    assert "Warning" not in cold.output + warm.output


@pytest.mark.parametrize("name", presets())
def test_no_preset_sets_what_its_cells_leave_unused(name, compose, job_of):
    preset = [f"experiment={name}"]
    cells = expand(preset, dict(compose(preset).hydra.sweeper.params or {}))
    if job := job_of(cells[-1]):
        assert not warnings_of(job)
    else:  # it needs the user's files
        assert name.startswith(
            (
                "pruning",
                "attack",
                "finetune",
                "train",
                "tenfold",
                "components",
                "frontier_secrets",
                "leaderboard",
            )
        )


def test_hydras_settings_for_the_other_mode_are_named(bodhi, capsys, tmp_path):
    assert "hydra/launcher is not used" in bodhi(*QUICK, "hydra/launcher=joblib", "dry_run=true").output
    assert run(["-m", *QUICK, "dry_run=true", f"hydra.run.dir={tmp_path}", f"workdir={tmp_path}"]) == 0
    assert "hydra.run.dir is not used" in capsys.readouterr().err
