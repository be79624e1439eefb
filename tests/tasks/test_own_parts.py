"""A user's encoder and defence, from a folder outside the repository, through every task."""

import sys

import pandas as pd
import pytest

from tests.docs.pages import ROOT, parts_on, save
from tests.training.small import on_disk, questions
from tests.vlm.tiny import tiny_folder

TUNING = [
    "task=finetune", "task.channel=in_process", "schedule.rounds=1", "schedule.steps=2", "lora.rank=2",
    "task.round_questions=0", "task.test_loss=false",
]  # fmt: skip
LISTED = ("random", "fixed", "divprune", "dtp", "dtp_blanked", "noise", "dtp_noise")
FRONTIER = [
    "task=frontier",
    *(f"task.defences.{name}=null" for name in LISTED),
    "task.attacks.inversion=null",
]
QUICK = ["task=prune", "task.timed_questions=0", "task.examples=0"]

PLAIN = """
import torch
from torch import nn

def encoder(width=16):
    return nn.Sequential(nn.AvgPool2d(7), nn.Conv2d(3, width, 4, 4), nn.ReLU())

def halve(x):
    return x.half()
"""


@pytest.fixture
def parts(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "path", sys.path[:])
    monkeypatch.setenv("PYTHONPATH", "")
    files = parts_on((ROOT / "docs/reference/components.md").read_text())
    files |= {
        "plain_parts.py": PLAIN,
        "backbone/small.yaml": "_target_: plain_parts.encoder\nwidth: 16",
        "mechanism/halve.yaml": "_target_: plain_parts.halve\n_partial_: true",
        "mechanism/dropout.yaml": "_target_: torch.nn.Dropout\np: 0.5",
    }
    save(files, tmp_path / "parts")
    return ["--config-dir", tmp_path / "parts"]


@pytest.fixture
def pictures(tmp_path):
    for number, question in enumerate(questions(60)):
        (folder := tmp_path / "pictures" / ("person" if number % 2 else "other")).mkdir(
            parents=True, exist_ok=True
        )
        (folder / question.photo.name).write_bytes(question.photo.source)
    return ["dataset=folder", f"dataset.root={tmp_path / 'pictures'}"]


@pytest.mark.parametrize(
    ("defence", "per_token"),
    [(["mechanism=narrow", "mechanism.width=6"], 6 * 4), (["codec=int2"], 8 + 2), (["codec=pca"], 8 * 4)],
    ids=["the manual's own stage", "int2", "pca"],
)
def test_one_defence_runs_through_all_four_tasks(run_task, parts, tmp_path_factory, defence, per_token):
    options = [*on_disk(tmp_path_factory), "vlm.max_new_tokens=1", *defence]
    pruned = run_task(*parts, *QUICK, *options, "pruning=uniform").metrics
    attacked = run_task(*parts, "task=attack", *options, "pruning=uniform").metrics
    assert pruned["bytes"] == attacked["bytes"] == 26 * per_token + 8 and attacked["conclusion"] == "leaks"
    tuned = run_task(*parts, *TUNING, *options, "paradigm=split", "paradigm.clients=2", "task.noise_at=cut")
    positions = tuned.metrics["positions"] * tuned.metrics["examples"]
    assert 0 < tuned.metrics["cut_bytes_up"] / positions - per_token - 9 < 2
    assert (tuned.folder / "adapter/stages.safetensors").is_file() == (tuned.metrics["stage_parameters"] > 0)
    table = pd.read_csv(run_task(*parts, *FRONTIER, *options).folder / "frontier.csv")
    assert table["bytes"].tolist() == [64 * 32 * 4, 64 * per_token] and table["reidentify_top1"].min() > 0.5


def test_prune_takes_any_mechanism(run_task, tmp_path_factory):
    options = [*QUICK, *on_disk(tmp_path_factory), "dataset.split=all"]
    clean, faint, heavy = (
        run_task(*options, *more)
        for more in ([], *(["mechanism=gaussian", f"scale={s}"] for s in (1e-9, 100)))
    )
    answers = [
        pd.read_csv(result.folder / "records.csv")["prediction"].fillna("")
        for result in (clean, faint, heavy)
    ]
    assert answers[0].equals(answers[1]) and (answers[0] == answers[2]).mean() < 0.2
    assert "gaussian noise of scale 100" in heavy.output


@pytest.mark.parametrize("attack", ["reidentify", "inversion attack.side=32", "attribute"])
def test_a_plain_module_is_attacked_and_named(run_task, parts, pictures, attack):
    result = run_task(
        *parts, "task=attack", *f"attack={attack}".split(), *pictures, "backbone=small", "mechanism=halve"
    )
    assert (result.metrics["model"], result.metrics["bytes"]) == (
        "a network of 784 parameters, at 224 pixels",
        64 * 16 * 2,
    )
    assert (
        result.metrics["conclusion"] == "leaks"
        and "a network of" in (result.folder / "summary.html").read_text()
    )


def test_a_chosen_backbone_is_attacked_in_place_of_the_vlm(run_task, tmp_path_factory, model_folder):
    options = ["task=attack", *on_disk(tmp_path_factory), "pruning=divprune"]
    for choice, model, tokens in [
        ([], "Llava tiny-deep-0", 26),
        (["backbone=siglip", f"backbone.name={model_folder('siglip')}"], "Siglip siglip, last layer", 16),
        (
            [f"backbone.name={model_folder('siglip')}", "attack.layer=block1"],
            "Siglip siglip, layer block1",
            16,
        ),
    ]:
        metrics = run_task(*options, *choice).metrics
        assert metrics["model"] == model and metrics["bytes"] // (32 * 4) == tokens
    backbone = ["backbone=dinov2", f"backbone.name={tiny_folder(tmp_path_factory, 'dinov2')}"]
    for more, said in [
        (["attack=fsha"], "no decoder"),
        (["attack=membership"], "training of a VLM"),
        (["pruning=visionzip"], "needs a VLM"),
    ]:
        refused = run_task(*options[:-1], *backbone, *more)
        assert refused.status == 2 and said in refused.output


def test_the_frontier_of_a_backbone_has_a_probes_accuracy(run_task, parts, pictures):
    fewer = [
        "task.defences.random.keep=[0.4]",
        "task.defences.divprune=null",
        "task.defences.noise.noise=[300]",
    ]
    result = run_task(
        *parts,
        "task=frontier",
        *pictures,
        "backbone=small",
        "mechanism=dropout",
        *fewer,
        "task.attacks.inversion=null",
    )
    table = pd.read_csv(result.folder / "frontier.csv").set_index("defence")
    assert table["verdict"].to_dict() == {
        "none": "no noise",
        "random": "no noise",
        "noise": "consistent",
        "mechanism Dropout": "not audited",
    }
    assert (
        table.loc["none", "accuracy_low"] > 0.5
        and table.loc["noise", "accuracy_low"] < result.metrics["accuracy_baseline"] == 0.5
    )
    assert "need a VLM, and are left out: fixed, dtp" in result.output and "subfolder" in result.output
    assert "not clearly above its baseline" not in (result.folder / "report.html").read_text()


def test_the_frontier_says_when_the_labels_cannot_be_learned_at_all(run_task, parts, pictures, tmp_path):
    for number, path in enumerate(sorted((tmp_path / "pictures").glob("*/*"))):  # half of each kind
        path.rename(tmp_path / "pictures" / ("person" if number % 2 else "other") / path.name)
    result = run_task(
        *parts, *FRONTIER, *pictures, "backbone=small", "mechanism=dropout", "against=[attribute]"
    )
    assert "not clearly above its baseline" in (result.folder / "report.html").read_text()


def test_the_audit_takes_them_too(run_task, parts):
    result = run_task(*parts, "backbone=small", "sensitivity=annotations", "mechanism=halve", "replicates=0")
    assert result.metrics["verdict"] == "under_noised" and result.metrics["images_encoded"] == 8
    again, wider = (
        run_task(*parts, "backbone=small", "sensitivity=annotations", "replicates=0", f"backbone.width={w}")
        for w in (16, 8)
    )
    assert (again.metrics["images_encoded"], wider.metrics["images_encoded"]) == (0, 8)
    assert "add _partial_: true" in run_task(*parts, "mechanism=halve", "~mechanism._partial_").output


def test_a_vlm_whose_images_differ_in_their_tokens_needs_nothing_more(run_task, tmp_path, tmp_path_factory):
    rows = ["image,question,answer"]
    for number, question in enumerate(questions(18)):
        (path := tmp_path / "labels" / ("person" if number % 2 else "other") / f"{number}.png").parent.mkdir(
            parents=True, exist_ok=True
        )
        question.photo.load().resize([(64, 64), (96, 48), (48, 96)][number % 3]).save(path)
        rows.append(f"{path},Is it red?,{question.answer}")
    (tmp_path / "table.csv").write_text("\n".join(rows))
    options = [
        *on_disk(tmp_path_factory)[:-1],
        f"dataset.root={tmp_path / 'table.csv'}",
        "vlm._target_=tests.vlm.tiny.Varying",
        "vlm.aspect=stretch",  # or every image would be a square
        "vlm.max_new_tokens=1",
    ]
    encoders = [
        f"task.{key}_encoder={tiny_folder(tmp_path_factory, kind)}"
        for key, kind in (("text", "clip"), ("patch", "dinov2"))
    ]
    short = ["task.epochs=1", "task.head_epochs=1", "task.oracle_questions=2", "task.borrowed_questions=1"]
    labels = ["sensitivity_data=folders", f"sensitivity_data.root={tmp_path / 'labels'}"]
    pruner = run_task("task=train_dtp", *options, *labels, *encoders, *short)
    options += [
        "pruning=fixed",
        f"pruning.checkpoint='{pruner.metrics['checkpoint']}'",
        "pruning.ratio=0.25",
        "codec=int8",
    ]
    records = pd.read_csv(run_task(*QUICK[:1], *options, "dataset.split=all").folder / "records.csv")
    assert (
        records["tokens"].tolist() == [48, 24, 24] * 6
        and records["bytes"].tolist() == [48 * 34 + 8, 24 * 34 + 4, 24 * 34 + 4] * 6
    )
    tuned = run_task(
        *TUNING, *options, "paradigm=split", "paradigm.clients=1", "schedule.steps=5", "task.record=true"
    )
    assert 24 < tuned.metrics["tokens"] < 48
    for more in (
        ["attack=reidentify"],
        ["attack=inversion", "attack.side=32", f"recording='{tuned.folder}'"],
        ["attack=fsha", "attack.side=32", "attack.steps=2"],
    ):
        assert run_task("task=attack", *options, *more).metrics["conclusion"] == "leaks", more
    assert (
        run_task(
            "task=attack", *options, "attack=idlg", "attack.side=32", "attack.steps=1", "attack.images=3"
        ).metrics["images"]
        == 3
    )
