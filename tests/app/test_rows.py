"""A comparison's rows, in `load_results` and in MLflow."""

import json
import math
import shutil

import numpy as np
import pandas as pd
import pytest
from mlflow import MlflowClient

import bodhi_exp
from bodhi_exp.app.dashboard import VIEW, addresses
from bodhi_exp.app.tracking.record import RunRecord
from bodhi_exp.core.errors import InputError
from bodhi_exp.reporting.folder import ROWS_FILE, Row, save_result
from bodhi_exp.reporting.page import Page
from bodhi_exp.tasks.base import Outcome, Task

PAGE = Page("Compared", ["Three defences."])
METRICS = {"settings": 3, "images": 8, "accuracy": 0.9, "top1": 1.0, "model": "tiny"}
FIGURES = ["defence", "strength", "accuracy", "top1", "images", "conclusion", "model"]


def rows(seed=0):
    return [
        Row({"defence": "none", "strength": ""}, {"accuracy": 0.9, "top1": 1.0, "conclusion": "leaks"}),
        Row({"defence": "noise", "strength": "2x"}, {"accuracy": 0.5 + seed / 8, "top1": math.nan}),
        Row({"defence": "blur", "strength": "3x"}, {"accuracy": np.float32(0.25)}),
    ]


class compared(Task):
    def run(self, context):
        return Outcome(METRICS, PAGE, ["settings", "images"], rows=rows(context.seed))


@pytest.fixture
def compare(bodhi, tmp_path):
    (tmp_path / "parts/task").mkdir(parents=True)
    (tmp_path / "parts/task/compared.yaml").write_text(f"_target_: {__name__}.compared")
    return lambda *more, **where: bodhi("--config-dir", tmp_path / "parts", "task=compared", *more, **where)


def assert_are_the_rows(table):
    assert table[FIGURES].astype(object).fillna("-").to_numpy().tolist() == [
        ["none", "", 0.9, 1.0, 8, "leaks", "tiny"],
        ["noise", "2x", 0.5, "-", 8, "-", "tiny"],
        ["blur", "3x", 0.25, "-", 8, "-", "tiny"],
    ]


def test_a_saved_comparison_loads_by_row_and_no_row_has_anothers_figure(tmp_path):
    save_result(tmp_path, METRICS, PAGE, rows())
    assert_are_the_rows(bodhi_exp.load_results(tmp_path))
    for path in tmp_path.iterdir():
        if path.name != ROWS_FILE:
            path.unlink()
    with pytest.raises(InputError, match=f"already holds {ROWS_FILE}"):
        save_result(tmp_path, {"accuracy": 0.1}, PAGE)


def test_each_row_is_a_nested_run_and_loads_even_without_its_folder(bodhi, compare):
    folder = compare("seed=0").folder
    table, store = bodhi_exp.load_results(bodhi.workdir), bodhi.store
    assert_are_the_rows(table)
    runs = [store.client.get_run(run) for run in table.run_id]
    assert [run.info.run_name for run in runs[:2]] == ["defence=none", "defence=noise strength=2x"]
    assert {run.data.tags["mlflow.parentRunId"] for run in runs} == {RunRecord.read(folder).run_id}
    assert runs[1].data.metrics == {"settings": 3, "images": 8, "accuracy": 0.5}
    assert runs[1].data.params.items() >= {"defence": "noise", "task": "compared"}.items()
    shutil.rmtree(folder)
    from_store = bodhi_exp.load_results(bodhi.workdir)
    assert_are_the_rows(from_store)
    assert from_store.run_id.equals(table.run_id)


@pytest.mark.parametrize("call", ["create_run", "set_terminated"])
def test_rows_that_a_frozen_server_half_took_are_uploaded_once(bodhi, compare, monkeypatch, call):
    real, calls = getattr(MlflowClient, call), []

    def freeze_at_the_second_row(*arguments):
        calls.append(real(*arguments))
        if len(calls) == (3 if call == "create_run" else 2):
            real(*arguments)  # the repeated request arrives too
            raise TimeoutError("timed out")
        return calls[-1]

    monkeypatch.setattr(MlflowClient, call, freeze_at_the_second_row)
    result = compare()
    assert result.status == 0 and "task=upload" in result.output
    assert_are_the_rows(bodhi_exp.load_results(bodhi.workdir))
    assert bodhi("task=upload").metrics["sent"] == 1
    runs = bodhi.store.search("")
    assert [run.info.status for run in runs] == ["FINISHED"] * 4
    assert sorted(run.data.metrics["accuracy"] for run in runs) == [0.25, 0.5, 0.9, 0.9]
    assert bodhi_exp.load_results(bodhi.workdir).run_id.nunique() == 3


def test_a_sweep_of_comparisons_has_every_cells_rows(bodhi, compare):
    folder = compare("-m", "seed=0,1").folder
    table = bodhi_exp.load_results(folder)
    assert table[table.defence == "noise"][["seed", "accuracy"]].to_numpy().tolist() == [[0, 0.5], [1, 0.625]]
    assert len(table) == table.run_id.nunique() == 6 and set(table.sweep) == {str(folder)}

    text = (folder / "summary.tex").read_text()
    assert "Settings" not in text and "blur & 3x & 2 & 0.25 & n/a" in text
    assert (bodhi("task=report").folder / "summary.tex").read_text() == text

    (folder / "cell001" / ROWS_FILE).unlink()
    assert "1 cells to run" in compare("-m", "seed=0,1", folder=folder).output
    assert set(opening_view(bodhi.store)[0]) == set(bodhi_exp.load_results(folder).run_id)


def opening_view(store):
    """Return the runs and the columns of the saved view that the dashboard's address names."""
    address = addresses(store, "http://127.0.0.1:5000")[0]
    assert address.endswith(f"/runs?workflowType=machine_learning&viewStateShareKey={VIEW}")
    saved = store.client.get_experiment(store.experiment).tags[f"mlflow.sharedViewState.{VIEW}"]
    state = json.loads(json.loads(saved)["state"])
    return [run.info.run_id for run in store.search(state["searchFilter"])], state["selectedColumns"]


def test_the_dashboard_opens_on_the_latest_sweep_or_comparison(bodhi, compare):
    assert addresses(bodhi.store, "")[0].endswith("/runs?workflowType=machine_learning")
    sweep = bodhi("-m", "dataset=synthetic", "replicates=0", "epsilon=0.1,1")
    runs, columns = opening_view(bodhi.store)
    assert set(runs) == set(bodhi_exp.load_results(sweep.folder).run_id)
    assert columns[:3] == ["params.`epsilon`", "tags.`verdict`", "metrics.`noise_to_feature`"]
    comparison = compare()
    runs, columns = opening_view(bodhi.store)
    assert set(runs) == set(bodhi_exp.load_results(comparison.folder).run_id)
    assert columns == [
        "params.`defence`", "params.`strength`", "tags.`conclusion`", "metrics.`accuracy`", "metrics.`top1`",
    ]  # fmt: skip


@pytest.mark.parametrize("has_record", [False, True])
def test_a_released_frontier_loads_from_its_csv_file(tmp_path, has_record):
    save_result(tmp_path, METRICS | {"working_attacks": 1}, PAGE)
    config = {"dry_run": False, "task": {"_target_": "bodhi_exp.tasks.frontier.frontier"}}
    (tmp_path / "config.yaml").write_text(json.dumps(config).replace('"', ""))
    if has_record:
        RunRecord("frontier", status="FINISHED").write(tmp_path)
    table = pd.DataFrame([{**row.settings, **row.metrics} for row in rows()])
    table.to_csv(tmp_path / "frontier.csv", index=False)
    assert_are_the_rows(bodhi_exp.load_results(tmp_path))
