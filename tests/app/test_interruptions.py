"""A command that is stopped at any of its writes gives the same result when it is repeated."""

import copy
import json
import os
import re

import pandas as pd
import pytest
import torch
from hydra._internal.config_loader_impl import ConfigLoaderImpl

import bodhi_exp
from bodhi_exp.app.tracking.record import RunRecord
from bodhi_exp.app.tracking.store import Store, local_uri
from bodhi_exp.core.errors import InputError
from bodhi_exp.core.files import remove_partial_files
from bodhi_exp.core.tensorfile import from_bytes, tensor_digest
from bodhi_exp.reporting.folder import save_result
from bodhi_exp.reporting.page import Page, Table
from bodhi_exp.tasks.base import Outcome, Task
from bodhi_exp.training.paradigms import Split
from tests.fixtures import contents
from tests.interruptions import interrupt, restore, snapshot, stops_of
from tests.training.small import small_run, trained
from tests.vlm.tiny import deep_vlm  # noqa: F401

PAGE = Page("Tiny", ["It is small."], [Table("rows", "Rows", pd.DataFrame({"a": [1, 2]}))])


class tiny(Task):
    def run(self, context):
        entry = context.cache.fetch(
            "tiny", f"{context.seed:032}", lambda: {"value": torch.tensor(context.seed + 0.5)}
        )
        return Outcome({"score": entry["value"].item()}, PAGE, ["score"], {"step/loss": [2.0, 1.0]})


@pytest.fixture
def command(bodhi, tmp_path, monkeypatch):
    """Runs the tiny task in one folder. Each config is composed once, as that is most of a command's time."""
    load, composed = ConfigLoaderImpl.load_configuration, {}

    def load_once(loader, *arguments, **options):
        key = repr([arguments, options])
        if key not in composed:
            composed[key] = load(loader, *arguments, **options)
        return copy.deepcopy(composed[key])

    monkeypatch.setattr(ConfigLoaderImpl, "load_configuration", load_once)
    (tmp_path / "parts/task").mkdir(parents=True)
    (tmp_path / "parts/task/tiny.yaml").write_text(f"_target_: {__name__}.tiny")
    words = ["--config-dir", tmp_path / "parts", "task=tiny"]
    return lambda *more: bodhi(*words, *more, folder=bodhi.workdir / "result")


def outcome(bodhi):
    """Return all that a user finds afterwards, apart from the stopped attempt's files and run."""
    files = {}
    for name, content in contents(bodhi.workdir).items():
        if name.endswith("job.json"):
            content = {key: json.loads(content)[key] for key in ("status", "metrics", "files", "series")}
        if name.endswith(".safetensors"):  # its header is in no fixed order
            content = tensor_digest(**from_bytes(content))
        if re.search(r"\.roster|\.cells/|mlflow\.db$", name):  # they hold ids
            content = None
        # The cache clears its own partial files after an hour, as another process may be writing them.
        if not re.search(r"earlier/\d+/[^.]|^artifacts/|\.lock$|^cache/.*partial$", name):
            files[name] = content
    store, runs = Store(local_uri(bodhi.workdir), bodhi.workdir, look=True), {}
    assert not store.search("attributes.status = 'RUNNING'")
    for run in store.search("attributes.status != 'KILLED'"):
        folder, attached = run.data.tags["folder"], bodhi.workdir / "artifacts" / run.info.run_id
        if "/earlier/" not in folder:
            assert folder not in runs
            shown = {name: content for name, content in contents(attached).items() if "/." not in name}
            runs[folder] = run.info.status, run.data.metrics, run.data.params, shown
    assert len(store.search("tags.`bodhi.kind` = 'sweep'")) <= 1
    return files, runs


def assert_resumes(bodhi, work):
    """Kill the work at every stop. Ctrl-C and a full disk take turns, as each costs two commands."""
    folder, start = bodhi.workdir, snapshot(bodhi.workdir)
    stops = stops_of(folder, work)
    expected = outcome(bodhi)
    assert expected[0] and all(status == "FINISHED" for status, *_ in expected[1].values())

    def check(name):
        result = work()
        assert result.status == 0, f"{name}\n{result.output}"
        files, runs = outcome(bodhi)
        assert files == expected[0], name
        assert runs == expected[1], f"{name}\n{result.output}"

    for turn, stop in enumerate(stops):
        restore(folder, stop.state)
        check(f"Killed before {stop.name}")
        restore(folder, start)
        how = ("Ctrl-C", "full disk")[turn % 2]
        stopped = interrupt(folder, work, stop.number, how)
        assert stopped.status in (0, 2, 130), f"{how} before {stop.name}\n{stopped.output}"
        check(f"{how} before {stop.name}")
    return " ".join(stop.name for stop in stops)


def test_a_run(bodhi, command):
    names = assert_resumes(bodhi, command)
    assert all(
        part in names for part in ("commit mlflow.db", "cache/tiny", ".rows.csv", ".artifact.uploading")
    )


def test_a_sweep(bodhi, command):
    names = assert_resumes(bodhi, lambda: command("-m", "seed=1"))
    assert all(part in names for part in ("cell000/.report.html", ".cells.csv", "multirun.yaml torn"))


def test_a_run_that_moves_another_aside_keeps_it_whole(bodhi, command):
    first = contents(command("seed=5").folder) | {"job.json": b""}
    for stop in stops_of(bodhi.workdir, command):
        if bodhi.workdir / "result/earlier/1/summary.html" in stop.state and "commit" in stop.name:
            break  # the move is over
        restore(bodhi.workdir, stop.state)
        moved = command().folder / "earlier/1"
        assert contents(moved) | {"job.json": b""} == first, stop.name
        (run,) = bodhi.store.search("params.seed = '5'")
        assert run.data.tags["folder"] == RunRecord.read(moved).tags["folder"] == str(moved), stop.name


def test_a_save_is_repeated_and_only_a_whole_one_loads(tmp_path):
    (folder := tmp_path / "saved").mkdir()
    (folder / "notes.csv").write_text("mine")
    stops = stops_of(folder, lambda: save_result(folder, {"score": 1}, PAGE))
    expected = snapshot(folder)
    assert len(stops) > 4
    for stop in stops:
        restore(folder, stop.state)
        if not (folder / "metrics.json").exists():
            with pytest.raises(InputError, match="holds no run"):
                bodhi_exp.load_results(folder)
        save_result(folder, {"score": 1}, PAGE)
        assert snapshot(folder) == expected, stop.name
    restore(folder, stops[2].state | {folder / "rows.csv": b"mine, made since"})
    with pytest.raises(InputError, match=r"already holds rows\.csv"):
        save_result(folder, {"score": 1}, PAGE)
    assert (folder / "rows.csv").read_text() == "mine, made since"


def test_a_fine_tuning_that_goes_on_from_anothers_rounds(tmp_path, deep_vlm):  # noqa: F811
    vlm, folder, earlier = deep_vlm, tmp_path / "run", tmp_path / "earlier"
    paradigm, options = Split(clients=1, cut=1), {"steps": 1, "accumulation": 1, "record": True}
    trained(vlm, earlier, paradigm, **options)
    for last in earlier.glob("checkpoint/*/*-0002.safetensors"):
        last.unlink()
    run = small_run(vlm, folder, paradigm, **options)

    def work():
        remove_partial_files(folder.iterdir())  # as the app does when it takes the folder
        run.prepare("in_process", resume=earlier)
        run.train("in_process")
        run.save(run.shards[0])
        files = {name: content for name, content in contents(folder).items() if "earlier/" not in name}
        return {name: None if "checkpoint/" in name else content for name, content in files.items()}

    folder.mkdir()
    stops, expected = stops_of(folder, work), work()
    assert "adapter/adapter_model.safetensors" in expected and len(stops) > 20
    for stop in stops:
        restore(folder, stop.state)
        assert work() == expected, stop.name


def forget(folder, **changes):
    """Leave a run's record as the second release had it until all its files were written."""
    stored = json.loads((folder / "job.json").read_text())
    del stored["checksums"]
    stored |= {"version": 1, "status": "KILLED", "needs": [], "attachments": [], **changes}
    (folder / "job.json").write_text(json.dumps(stored))


def test_a_sweep_that_a_release_left_stuck_resumes_and_the_users_files_stay(bodhi, command):
    folder = command("-m", "seed=1").folder
    names = {path.name for path in folder.iterdir()}
    forget(folder, files=["sweep.json", "multirun.yaml"])
    forget(folder / "cell000", files=["config.yaml"])
    for place in (folder, folder / "cell000"):
        (place / "notes.csv").write_text("mine")
        os.utime(place / "notes.csv", (0, (place / "report.html").stat().st_mtime + 60))
    assert command("-m", "seed=1").status == 0
    assert {path.name for path in folder.iterdir()} == names | {"notes.csv", "earlier"}
    assert (folder / "cell000/notes.csv").is_file() and not list(folder.rglob("*-1.*"))


def test_a_new_summary_loses_neither_an_edited_table_nor_a_users_report(bodhi, command):
    folder = command("-m", "seed=1").folder
    (folder / "summary.tex").write_text("edited")
    (folder / "cells.csv").unlink()
    assert command("-m", "seed=1").status == 0
    assert contents(folder / "earlier") == {"1/summary.tex": b"edited"}
    forget(folder, files=["sweep.json", "multirun.yaml"])
    (folder / "report.html").write_text("mine")
    assert command("-m", "seed=1").status == 2 and (folder / "report.html").read_text() == "mine"
