import pandas as pd
import pytest
import torch
from safetensors.torch import load_file

from bodhi_exp.training.members import read_members
from bodhi_exp.vlm import layers, loading
from tests.training.small import on_disk, questions

BARELY_SCORED = ["task.round_questions=0", "task.test_loss=false", "vlm.max_new_tokens=1"]


@pytest.fixture
def small(tmp_path_factory):
    options = [
        "task=finetune",
        "task.channel=in_process",
        "schedule.rounds=2",
        "schedule.steps=4",
        "lora.rank=4",
    ]
    return [*options, *on_disk(tmp_path_factory)]


def test_a_run_learns_and_logs_every_round(bodhi, small):
    result = bodhi(
        *small, "paradigm=u_shaped", "paradigm.clients=2", "pruning=random", "schedule.learning_rate=0.01"
    )
    metrics, records = result.metrics, pd.read_csv(result.folder / "questions.csv")
    assert metrics["test_loss_change_high"] < 0 and metrics["tokens"] == 26
    assert metrics["test_loss"] == pytest.approx(records["loss"].mean())
    assert metrics["questions"] + metrics["training_questions"] == 24 and metrics["examples"] == 32
    (run,) = bodhi.store.search("")
    for name in ("loss", "accuracy", "tokens", "bytes_up", "bytes_down"):
        assert len(bodhi.store.client.get_metric_history(run.info.run_id, f"round/{name}")) == 2
    assert metrics["bytes_up"] == pd.read_csv(result.folder / "rounds.csv")["bytes_up"].sum() > 0
    columns = [
        name for name in pd.read_csv(result.folder / "rounds.csv") if name in ("tokens", "loss", "positions")
    ]
    assert columns == ["loss", "positions", "tokens"]  # in every run
    shared = (result.folder / "summary.html").read_text()
    assert "Pruning is random, dropped after the vision encoder" in shared
    assert f"Clients sent {metrics['bytes_up'] / 1000:.1f} kB" in shared
    assert "teacher-forced" in shared and ".png" not in shared and "Is it red" not in shared
    assert {file.name for file in (result.folder / "adapter").iterdir()} == {
        "adapter_config.json",
        "adapter_model.safetensors",
    }


def test_scores_are_not_shared_between_adapters_and_resume_repeats_them(run_task, small):
    first, control = (
        run_task(*small, "dataset.split=all"),
        run_task(*small, "dataset.split=all", "task.shuffle_images=true"),
    )
    assert first.metrics["questions"] + first.metrics["training_questions"] == 24
    assert first.metrics["test_loss_before"] == control.metrics["test_loss_before"]
    assert first.metrics["bytes_up"] == 0
    # The control trains on the same images, but never with a question that only one of them has.
    own = [question for question in questions(12, each=2) if question.text != "Is it red?"]
    members, controls = (read_members(run.folder / "adapter") for run in (first, control))
    assert controls.images == members.images and not any(map(controls.holds, own))
    assert [members.holds(q) for q in own] == [q.content in members.images for q in own]
    page = (first.folder / "summary.html").read_text()
    assert "is sent the visual tokens" in page and "none are counted" in page and "Clients sent" not in page
    again = run_task(*small, "dataset.split=all", f"task.resume='{first.folder}'")
    assert again.metrics | {"adapter": ""} == first.metrics | {"adapter": ""} and "Round" not in again.output


@pytest.mark.parametrize("place", ["tokens", "cut"])
def test_the_audit_checks_a_recorded_run(run_task, small, place):
    declared = ["scale=0.05", "clip_norm=3"]
    options = [
        *small,
        "paradigm=split",
        "paradigm.clients=2",
        "task.record=true",
        f"task.noise_at={place}",
        *declared,
    ]
    for mechanism, verdict in [
        ("laplace", "consistent"),
        ("wrong_scale", "under_noised"),
        ("skipped_clip", "mismatch"),
    ]:
        run = run_task(*options, f"mechanism={mechanism}", *BARELY_SCORED)
        assert run.status == 0, run.output
        audit = run_task("dataset=recording", f"dataset.root='{run.folder}'", *declared, "replicates=0")
        assert audit.metrics["verdict"] == verdict
    seen = load_file(run.folder / "recording/server/round-0002/client-2-activations-00001.safetensors")
    kept = load_file(run.folder / "recording/client-2/round-0002/00001.safetensors")
    assert torch.equal(seen["activations/values"], kept["observed"]) == (place == "cut")


def test_scoring_keeps_the_noise_at_the_cut_whatever_the_batch(run_task, small):
    options = [
        *small,
        "paradigm=split",
        "paradigm.clients=1",
        "task.noise_at=cut",
        "task.round_questions=0",
        "vlm.max_new_tokens=1",
    ]

    def loss(*more):
        return run_task(*options, "schedule.rounds=1", "schedule.steps=1", *more).metrics["test_loss_before"]

    clean, drowned = loss(), loss("mechanism=gaussian", "scale=1e4")
    # The decoder normalises its input, so noise that drowns the activations gives one loss at any scale.
    louder = loss("mechanism=gaussian", "scale=1e6", "task.batch_size=3", "cache_limit_gb=1e-9")
    assert abs(louder - drowned) < abs(clean - drowned) / 100


def test_a_sweep_gives_each_option_the_settings_that_it_has(bodhi, small):
    options = ["paradigm=centralized,split", "paradigm.clients=2", "paradigm.per_client=true"]
    result = bodhi("-m", *small, *options, *BARELY_SCORED)
    assert result.status == 0, result.output
    assert (result.folder / "cell000/adapter/adapter_config.json").is_file()
    assert (result.folder / "cell001/adapter/client-2/adapter_config.json").is_file()
    assert bodhi("-m", *small, "paradigm=centralized,split", "paradigm.cliens=2").status == 2


@pytest.mark.parametrize(
    ("options", "said"),
    [
        (["paradigm=split", "paradigm.cut=4"], "give 1 to 3"),
        (["paradigm=u_shaped", "paradigm.cut=3", "paradigm.second_cut=2"], "cut < second_cut"),
        (["paradigm=federated", "paradigm.clients=12"], "more than the"),
        (["paradigm=federated"], "shared among 5 clients"),
        (["task.noise_at=cut"], "needs a cut"),
        (["task.resume=."], "holds no checkpoint"),
        (["lora.dropout=1", "schedule.warmup=2"], "lora.dropout"),
        (["dataset.split=all", "dataset.limit=1"], "two or more"),
    ],
)
def test_mistakes_are_refused_before_a_model_loads(run_task, small, monkeypatch, options, said):
    for module in (loading, layers):
        monkeypatch.setattr(module, "load_weights", None)
    result = run_task(*small, *options)
    assert result.status == 2 and said in result.output
