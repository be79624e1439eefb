"""Planted secrets from the command line, through pruning, fine-tuning and the attacks."""

import pandas as pd
import pytest

from tests.training.small import on_disk, subjects_on_disk

QUICK = ["attack=readout", "attack.practice=16"]


@pytest.fixture
def small(tmp_path_factory):
    return on_disk(tmp_path_factory, 24)


def test_every_task_plants_the_same_secrets_so_a_recording_can_be_read(run_task, small):
    planted = [*small, "plant=code", "pruning=annotations"]
    pruned = run_task("task=prune", *planted, "task.timed_questions=0", "task.examples=0")
    assert pruned.metrics["annotated_kept_fraction"] == 0 and 0.8 < pruned.metrics["kept_fraction"] < 0.97
    training = ["paradigm=split", "task.channel=in_process", "schedule.rounds=1", "task.round_questions=0"]
    tuned = run_task("task=finetune", *planted, *training, "schedule.steps=5", "task.record=true")
    tables = map(pd.read_csv, (pruned.folder / "records.csv", tuned.folder / "questions.csv"))
    assert len({frozenset(table["image_digest"]) for table in tables}) == 1 and "not used" not in tuned.output

    attack = ["task=attack", *QUICK, *planted, f"recording='{tuned.folder}'"]
    read = run_task(*attack)
    assert read.metrics["recovered"] == 0 and read.metrics["conclusion"] == "no conclusion"
    report, shared = ((read.folder / name).read_text() for name in ("report.html", "summary.html"))
    assert "The server read: " in report and "The server read: " not in shared
    assert "not in the data set" in run_task(*attack, "seed=1").output
    assert "leave task.queries out" in run_task(*attack, "task.queries=4").output


def test_identity_takes_a_folder_for_each_subject(run_task, small, tmp_path_factory):
    root = subjects_on_disk(tmp_path_factory)
    data = ["dataset=folder", f"dataset.root={root}", f"attack.classes={root / 'labels.csv'}"]
    metrics = run_task("task=attack", "attack=identity", *small[:-2], *data).metrics
    assert (metrics["conclusion"], metrics["top1_baseline"], metrics["identities"]) == ("leaks", 4 / 21, 6)
    assert metrics["top1_within_class_baseline"] == 7 / 21


def test_the_users_questions_stay_text_and_stay_private(run_task, small):
    result = run_task("task=attack", "attack=readout", *small, "attack.questions=['Name the <b>secret']")
    assert (
        result.metrics["recovered"] == 1 and "&lt;b&gt;secret" in (result.folder / "report.html").read_text()
    )
    assert "secret" not in (result.folder / "summary.html").read_text()


@pytest.mark.parametrize(
    ("options", "said"),
    [
        (["attack=readout", "attack.questions=code"], "add plant=code"),
        (["attack=readout", "attack.questions=Who"], "names no question"),
        (["attack=readout", "paradigm=federated"], "sends adapters and no features"),
        (["attack=identity"], "two identities or more"),
        (["plant=subject"], "plant.root is required"),
        (["plant=code", "plant.size=[0.5,0.2]"], "is not a range"),
        (["pruning=annotations"], "24 images have none"),
        (["task.queries=0"], "task.queries"),
    ],
)
def test_what_makes_no_sense_is_refused_before_a_model_is_loaded(run_task, small, monkeypatch, options, said):
    monkeypatch.setattr("bodhi_exp.vlm.loading.load_weights", None)
    result = run_task("task=attack", *small, *options)
    assert result.status == 2 and said in result.output
