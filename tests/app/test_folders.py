"""We never delete or overwrite what we did not write, never lose a result, and a work directory can move."""

import errno
import json
import os
import re
import shutil
from pathlib import Path

import pandas as pd
import pytest
import torch
from safetensors.torch import save_file

from bodhi_exp.app.main import run
from bodhi_exp.app.tracking.store import Store, tracking_uri
from bodhi_exp.pruning.checkpoint import Checkpoint, make_room
from tests.fixtures import contents
from tests.interruptions import restore, stops_of
from tests.pruning.small_run import make_data, trained
from tests.training.small import on_disk
from tests.vlm.tiny import tiny_folder

QUICK = ["dataset=synthetic", "replicates=0"]


@pytest.fixture
def tuning(tmp_path_factory):
    options = ["schedule.rounds=2", "schedule.steps=1", "lora.rank=2", "task.round_questions=0"]
    return ["task=finetune", *on_disk(tmp_path_factory), *options, "task.test_loss=false"]


def test_a_table_of_questions_in_the_runs_folder_is_refused_before_any_work(bodhi, tuning, tmp_path):
    data = shutil.copytree(Path(tuning[-6].partition("=")[2]).parent, tmp_path / "data")
    before = contents(data)
    result = bodhi(*tuning, f"dataset.root={data}/questions.csv", folder=data)
    assert result.status == 2 and "questions.csv, which bodhi-exp did not write" in result.output
    assert contents(data) == before and not bodhi.store.search("")


@pytest.mark.parametrize("name", ["metrics.json", "config.yaml", "report.html", "job.json"])
@pytest.mark.parametrize("flags", [[], ["-m"]], ids=["run", "sweep"])
def test_a_users_file_with_a_name_of_ours_is_never_replaced(bodhi, tmp_path, name, flags):
    (folder := tmp_path / "mine").mkdir()
    (folder / name).write_text('{"mine": 1}')
    assert bodhi(*flags, *QUICK, folder=folder).status == 2
    assert contents(folder) == {name: b'{"mine": 1}'}


def test_a_table_whose_name_is_taken_gets_another_and_only_ours_is_moved_later(bodhi, tmp_path):
    (folder := tmp_path / "mine").mkdir()
    (folder / "layers.csv").write_text("mine")
    assert all("layers-1.csv" in bodhi(*QUICK, folder=folder).output for _ in range(2))
    assert (folder / "layers.csv").read_text() == "mine" and (folder / "earlier/1/layers-1.csv").is_file()


@pytest.mark.parametrize("name", ["adapter/adapter_model.safetensors", "checkpoint/model.safetensors"])
def test_nor_are_a_users_weights(bodhi, tuning, pruner_options, tmp_path, name):
    (path := tmp_path / "mine" / name).parent.mkdir(parents=True)
    path.write_text("mine")
    pruner = ["task=train_dtp", *tuning[1:-5], *pruner_options("task")]
    result = bodhi(*(tuning if "adapter" in name else pruner), folder=tmp_path / "mine")
    assert result.status == 2 and "did not write" in result.output and path.read_text() == "mine"


def test_a_second_run_keeps_the_first_aside_and_a_dry_run_changes_nothing(bodhi):
    folder = bodhi(*QUICK).folder
    first = contents(folder)
    assert bodhi(*QUICK, "epsilon=5", "dry_run=true", folder=folder).status == 0 and contents(folder) == first
    assert bodhi(*QUICK, "epsilon=-1", folder=folder).status == 2 and contents(folder) == first

    assert bodhi(*QUICK, "mechanism=skipped_layer", "mechanism.layer=9", folder=folder).status == 2
    assert {path.name for path in folder.iterdir()} == {"config.yaml", "error.txt", "job.json", "earlier"}
    assert contents(folder / "earlier/1") | {"job.json": b""} == first | {"job.json": b""}
    (finished,) = bodhi.store.search("attributes.status = 'FINISHED'")
    assert finished.data.tags["folder"] == str(folder / "earlier/1")


def test_a_forced_fine_tuning_keeps_the_earlier_adapter_and_rounds_with_their_metrics(bodhi, tuning):
    first = contents(folder := bodhi(*tuning).folder)
    assert bodhi(*tuning, "seed=1", "force=true", folder=folder).status == 0
    assert contents(folder / "earlier/1") | {"job.json": b""} == first | {"job.json": b""}
    assert contents(folder / "adapter") != contents(folder / "earlier/1/adapter")


def test_a_second_pruner_keeps_the_first(bodhi, tuning, pruner_options):
    pruner = [
        "task=train_dtp",
        *tuning[1:-5],
        *pruner_options("task"),
        "task.epochs=1",
        "task.oracle_questions=2",
    ]
    first = contents((folder := bodhi(*pruner).folder) / "checkpoint")
    assert bodhi(*pruner, "seed=1", folder=folder).status == 0
    assert contents(folder / "earlier/1/checkpoint") == first != contents(folder / "checkpoint")


@pytest.mark.parametrize("move", [shutil.move, shutil.copytree])
def test_a_moved_or_copied_workdir_works_where_it_is(tmp_path, capsys, empty_database, move):
    old, new, grid = tmp_path / "old", tmp_path / "new place", ["-m", *QUICK, "seed=0,1"]
    old.mkdir()
    shutil.copy(empty_database, old)
    assert run([*grid, f"workdir={old}"]) == 0
    move(old, new)
    left = contents(old)
    for words in (grid, QUICK, ["task=report", f"hydra.run.dir={tmp_path}/report"]):
        assert run([*words, f"workdir='{new}'"]) == 0
    assert "0 cells to run, 2 already finished" in capsys.readouterr().err and contents(old) == left
    (summary,) = new.glob("sweeps/*/summary.csv")
    assert (tmp_path / "report/summary.csv").read_text() == summary.read_text()
    store = Store(tracking_uri(new), new)
    for one in store.search(""):
        assert one.info.artifact_uri.startswith(new.as_uri()) and store.client.list_artifacts(one.info.run_id)
        assert Path(one.data.tags["folder"]).is_relative_to(new)


def test_cells_whose_folders_or_adapters_were_deleted_run_again(bodhi, tuning):
    grid = ["-m", *tuning, "seed=0,1"]
    adapter = contents((folder := bodhi(*grid).folder) / "cell001/adapter")
    shutil.rmtree(folder / "cell001/adapter")
    assert "1 cells to run" in bodhi(*grid).output and contents(folder / "cell001/adapter") == adapter
    shutil.rmtree(folder)
    again = bodhi(*grid)
    assert "2 cells to run" in again.output and contents(again.folder / "cell001/adapter") == adapter


def test_the_cache_deletes_only_its_own_entries(bodhi, small_siglip):
    (mine := bodhi.workdir / "cache/x").mkdir(parents=True)
    for name in ("model.safetensors", f"{'a' * 32}.safetensors"):
        save_file({"weight": torch.zeros(9999)}, mine / name)
    (mine / ".env").write_text("mine")
    before = contents(mine)
    assert bodhi(*small_siglip, "cache_limit_gb=0.00003").status == 0
    assert bodhi("task=cache", "task.clear=true").status == 0
    assert contents(mine) == before and len(list(mine.parent.glob("*/*.safetensors"))) == 2


def test_the_cache_is_cleared_on_a_full_disk(bodhi, small_siglip, monkeypatch):
    bodhi(*small_siglip)
    make = Path.mkdir

    def full(path, *arguments, **options):
        if not path.exists() and any(bodhi.workdir.glob("cache/*/*.safetensors")):
            raise OSError(errno.ENOSPC, "No space left on device")
        make(path, *arguments, **options)

    monkeypatch.setattr(Path, "mkdir", full)
    assert run([*QUICK, f"workdir='{bodhi.workdir}'"]) == 2
    assert run(["task=cache", "task.clear=true", f"workdir='{bodhi.workdir}'"]) == 0
    (metrics,) = bodhi.workdir.glob("runs/*/metrics.json")
    assert json.loads(metrics.read_text())["entries"] == 0


def test_paths_and_the_causes_of_failures_stay_in_the_folder(bodhi, small_siglip, tmp_path):
    from PIL import Image

    for name in ("alice", "bob", "carol"):
        (tmp_path / name).mkdir()
        Image.linear_gradient("L").save(tmp_path / name / "a.png")
    (tmp_path / "carol/a.png").rename(broken := tmp_path / "carol/diagnosis.png")
    broken.write_bytes(broken.read_bytes()[:200])
    roots = ",".join(str(tmp_path / name) for name in ("alice", "bob", "carol"))
    result = bodhi("-m", *small_siglip, "dataset=folder", f"dataset.root={roots}")
    assert result.status == 2 and "diagnosis.png" in (result.folder / "report.html").read_text()
    assert pd.read_csv(result.folder / "cells.csv")["dataset.root"].str.endswith("alice").any()
    shared = [re.sub('"data:image.*?"', "", path.read_text()) for path in result.folder.rglob("summary.html")]
    shared += [str(one.data.tags) for one in bodhi.store.search("")]
    assert len(shared) == 7
    assert not [word for word in ("alice", "bob", "carol", "diagnosis") if word in " ".join(shared)]


@pytest.mark.parametrize(
    ("name", "words"),
    [
        ("optimization_results.yaml", ["hydra/sweeper=optuna", "objective=rmse"]),
        ("multirun.yaml", ["hydra/sweeper=basic", "dry_run=true"]),
    ],
)
def test_a_stock_sweeper_replaces_no_file_either(bodhi, tmp_path, name, words):
    (tmp_path / name).write_text("mine")
    assert bodhi("-m", *QUICK, "K=2,3", *words, folder=tmp_path).status == 2
    assert (tmp_path / name).read_text() == "mine"


@pytest.mark.parametrize("flags", [[], ["-m"]], ids=["run", "sweep"])
def test_a_workdir_in_the_home_folder_stays_whole(bodhi, tmp_path, monkeypatch, flags):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.chdir(tmp_path)
    assert run([*flags, *QUICK, f"workdir='~/{bodhi.workdir.name}'"]) == 0
    assert list(bodhi.workdir.rglob("report.html")) and not (tmp_path / "~").exists()


@pytest.mark.parametrize("beside", [True, False], ids=["shared folder", "own folders"])
def test_a_second_user_of_a_database_needs_nothing_of_the_firsts(
    tmp_path, empty_database, monkeypatch, beside
):
    (shared := tmp_path / "shared").mkdir()
    monkeypatch.setenv("MLFLOW_TRACKING_URI", uri := f"sqlite:///{shutil.copy(empty_database, shared)}")
    if not beside:  # as with PostgreSQL, and as a release left an experiment
        access = os.access
        monkeypatch.setattr(os, "access", lambda path, mode: Path(path) != shared and access(path, mode))
    first, second = tmp_path / "first", tmp_path / "second"
    assert run([*QUICK, f"workdir={first}"]) == 0
    shutil.rmtree(first)
    first.touch()  # nobody can write below it
    assert run(["-m", *QUICK, "seed=1", f"workdir={second}"]) == 0
    assert run(["task=report", f"workdir={second}"]) == 0
    store = Store(uri, second)
    for one in store.search("")[:2]:
        assert one.info.status == "FINISHED" and store.client.list_artifacts(one.info.run_id)
        assert one.info.artifact_uri.startswith((shared if beside else second).as_uri())


def test_an_experiment_keeps_the_place_that_its_owner_chose(tmp_path, empty_database, monkeypatch):
    monkeypatch.setenv("MLFLOW_TRACKING_URI", uri := f"sqlite:///{shutil.copy(empty_database, tmp_path)}")
    Store(uri, tmp_path).client.create_experiment("team", (tmp_path / "nfs/artifacts").as_uri())
    monkeypatch.setenv("MLFLOW_EXPERIMENT_NAME", "team")
    assert run([*QUICK, f"workdir={tmp_path}/mine"]) == 0
    assert list(tmp_path.glob("nfs/artifacts/*/artifacts/metrics.json"))


def test_moved_inputs_keep_their_cached_results_and_changed_ones_do_not(bodhi, tmp_path_factory, tmp_path):
    first = tmp_path / "first"
    shutil.copytree(trained(tmp_path_factory)[0], first / "pruner")
    for kind in ("llava", "clip", "dinov2"):
        shutil.copytree(tiny_folder(tmp_path_factory, kind), first / kind)
    make_data(first)

    def entries_after(folder):
        words = ["task=frontier", "vlm=llava", f"vlm.name={folder}/llava", "vlm.dtype=float32"]
        words += ["vlm.system_prompt=''", "vlm.max_new_tokens=2"]
        words += ["dataset=vqa_table", f"dataset.root={folder}/questions.csv"]
        words += [f"pruning.checkpoint={folder}/pruner", f"public_images={folder}/labels", "codec=int8"]
        words += [f"pruning.text_encoder={folder}/clip", f"pruning.patch_encoder={folder}/dinov2"]
        idle = ("random", "fixed", "divprune", "dtp_blanked", "noise", "dtp_noise")
        words += [*(f"task.defences.{name}=null" for name in idle), "task.defences.dtp.keep=[0.5]"]
        result = bodhi(
            *words, "task.attacks.inversion=null", "task.attacks.attribute=null", "task.timed_questions=0"
        )
        assert result.status == 0, result.output
        entries = bodhi.workdir.glob("cache/*/*.safetensors")
        return {path for path in entries if path.parent.name != "questions"}  # a parsed table holds its paths

    before = entries_after(first)
    moved = first.rename(tmp_path / "moved")
    assert entries_after(moved) == before
    pruner = Checkpoint.load(moved / "pruner")
    next(pruner.members[1].network.parameters()).add_(1)
    pruner.save(moved / "pruner")
    assert entries_after(moved) > before


def test_a_pruner_whose_saving_was_stopped_makes_way_for_the_next(tmp_path, tmp_path_factory):
    pruner = Checkpoint.load(trained(tmp_path_factory)[0])

    def work():
        make_room(tmp_path)
        pruner.save(tmp_path / "checkpoint")

    work()
    expected = contents(tmp_path / "checkpoint")
    for stop in stops_of(tmp_path, work):
        restore(tmp_path, stop.state)
        work()
        assert contents(tmp_path / "checkpoint") == contents(tmp_path / "earlier/1/checkpoint") == expected
