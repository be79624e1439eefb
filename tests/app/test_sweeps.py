import importlib
import sys

import pandas as pd
import pytest
import torch
from scipy import stats

from bodhi_exp.core import code
from tests.training.small import on_disk, scene

GRID = ["-m", "dataset=synthetic", "replicates=0", "epsilon=0.1,1.0", "seed=0,1,2"]


def sweeps(store):
    return store.search("tags.`bodhi.kind` = 'sweep'")


@pytest.mark.usefixtures("real_figures")
def test_a_sweep_is_a_parent_with_named_children_and_a_true_summary(bodhi):
    result, store = bodhi(*GRID), bodhi.store
    (parent,) = sweeps(store)
    children = store.children(parent.info.run_id)
    assert result.status == 0 and parent.info.status == "FINISHED"
    assert {child.info.run_name for child in children} == {
        f"epsilon={e} seed={s}" for e in (0.1, 1.0) for s in range(3)
    }
    values = [child.data.metrics["rmse"] for child in children if child.data.params["epsilon"] == "0.1"]
    row = pd.read_csv(result.folder / "summary.csv").set_index(["epsilon", "metric"]).loc[0.1, "rmse"]
    interval = stats.ttest_1samp(values, 0).confidence_interval()
    assert row.tolist() == pytest.approx([3, stats.tmean(values), stats.tstd(values), *interval])
    attached = {artifact.path for artifact in store.client.list_artifacts(parent.info.run_id)}
    assert {
        "summary.csv",
        "summary.md",
        "summary.tex",
        "summary.html",
        "summary.png",
        "summary.pdf",
        "summary.svg",
    } <= attached
    assert "The noise matched its declaration in all 6 runs." in " ".join(result.output.split())

    bodhi("-m", "dataset=synthetic", "replicates=0", "K=2")
    rebuilt = bodhi("task=report", f"task.sweep='{parent.info.run_id[:8]}'")
    for name in ("summary.csv", "summary.md", "summary.tex", "report.html"):
        assert (rebuilt.folder / name).read_text() == (result.folder / name).read_text()


def test_finished_cells_are_skipped_unless_forced(bodhi):
    grid = [*GRID[:3], "seed=0,1"]
    assert "2 cells to run" in bodhi(*grid).output
    again = bodhi(*grid).output
    assert (
        "0 cells to run" in again
        and "hydra.sweep.dir is not used" in again
        and len(bodhi.store.search("")) == 3
    )
    assert "2 have finished already" in bodhi(*grid, "dry_run=true").output
    assert "2 cells to run" in bodhi(*grid, "force=true").output and len(sweeps(bodhi.store)) == 2


def test_failing_cells_are_logged_and_the_rest_finish(bodhi):
    result = bodhi(*GRID[:3], "mechanism=skipped_layer", "mechanism.layer=9,0", "K=0,2")
    (parent,) = sweeps(bodhi.store)
    children = {child.info.run_name: child for child in bodhi.store.children(parent.info.run_id)}
    assert result.status == 2 and parent.info.status == "FAILED"
    assert [name for name, child in children.items() if child.info.status == "FINISHED"] == [
        "mechanism.layer=0 K=2"
    ]
    causes = pd.read_csv(result.folder / "failures.csv").iloc[:, -1]
    assert len(causes) == 3 and (
        causes.str.contains("does not exist").sum(),
        causes.str.contains("K=0").sum(),
    ) == (1, 2)


def test_a_violation_in_any_cell_is_the_sweeps_status_even_on_resuming(bodhi):
    grid = [*GRID[:3], "mechanism=none,laplace", "fail_on_violation=true"]
    assert [bodhi(*grid).status for _ in range(2)] == [1, 1]


def test_changed_data_is_never_answered_from_an_old_result(bodhi, small_siglip, tmp_path):
    from PIL import Image

    grid = ["-m", *small_siglip, "dataset=folder", f"dataset.root={tmp_path}/pictures", "K=2,3"]
    (tmp_path / "pictures").mkdir()
    outputs = []
    for angle in (0, 0, 90):
        Image.linear_gradient("L").rotate(angle).save(tmp_path / "pictures" / "a.png")
        outputs.append(bodhi(*grid).output)
    assert ["2 cells to run" in output for output in outputs] == [True, False, True]
    assert sorted(
        run.data.metrics["images_encoded"]
        for run in bodhi.store.search("params.K != '4'")
        if run.data.metrics
    ) == [0, 0, 1, 1]


def test_a_change_in_code_that_a_users_component_imports_reruns_it(bodhi, tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    (tmp_path / "own_shift.py").write_text(
        "from own_amount import AMOUNT\nclass Shift:\n    def apply(self, values, site): return values + AMOUNT\n"
    )
    deviations = []
    for amount in (1, 2):
        (tmp_path / "own_amount.py").write_text(f"AMOUNT = {amount}\n")
        for name in ("own_shift", "own_amount"):  # as a new process would find things
            sys.modules.pop(name, None)
        importlib.invalidate_caches()
        code.code_digest.cache_clear()
        importlib.import_module("bodhi_exp.app.config.builder")._callable.cache_clear()
        result = bodhi(
            *GRID[:3], "seed=0,1", "mechanism=none", "~mechanism.family", "mechanism._target_=own_shift.Shift"
        )
        deviations.append(pd.read_csv(result.folder / "cells.csv").deviation.mean())
    assert deviations == pytest.approx([1, 2])


def test_a_change_in_a_file_that_a_users_component_reads_reruns_it(bodhi, tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    (tmp_path / "own_reader.py").write_text(
        "class Shift:\n    def __init__(self, file): self.file = file\n"
        "    def apply(self, values, site): return values + float(open(self.file).read())\n"
    )
    own = ["mechanism=none", "~mechanism.family", "mechanism._target_=own_reader.Shift"]
    deviations = []
    for amount in ("1", "2"):
        (tmp_path / "amount.txt").write_text(amount)
        result = bodhi(*GRID[:3], "seed=0", *own, f"+mechanism.file='{tmp_path / 'amount.txt'}'")
        deviations.append(pd.read_csv(result.folder / "cells.csv").deviation.mean())
    assert deviations == pytest.approx([1, 2])


def test_table_iv_is_within_two_of_the_papers_deviations(bodhi):
    result = bodhi("task=reproduce", "task.only=[table4]")
    table = pd.read_csv(result.folder / "reproduction.csv")
    rows = table[(table.preset == "table4") & ~table.figure.str.startswith("EMPA")]
    assert len(rows) == 10
    for paper, ours in zip(rows.paper, rows.ours, strict=True):
        (mean, deviation), found = map(float, paper.split("±")), float(ours.split("±")[0])
        assert abs(found - mean) <= 2 * deviation
    assert set(table[table.preset != "table4"].ours) == {"not run"}


def test_sweeping_over_presets_keeps_each_ones_own_sweep(bodhi):
    result = bodhi("-m", "experiment=table4,noise_ratio", "dataset=synthetic", "seed=0", "dry_run=true")
    assert result.status == 0 and "2 of 2 cells" in result.output and "9 of 9 cells" in result.output


class OwnGenerator:
    def __init__(self):
        self._generator = torch.Generator().manual_seed(0)

    def __call__(self, values):
        return values + 10 * torch.randn(values.shape, generator=self._generator)


def test_a_component_with_a_state_starts_afresh_in_every_cell(bodhi):
    own = ["mechanism=none", "~mechanism.family", f"mechanism._target_={__name__}.OwnGenerator"]
    cells = pd.read_csv(bodhi(*GRID[:3], *own, "alpha=0.05,0.01").folder / "cells.csv")
    assert cells.deviation[0] == cells.deviation[1]


def test_changed_public_images_are_never_answered_from_an_old_result(bodhi, tmp_path_factory, tmp_path):
    options = ["codec=pca", f"public_images={tmp_path}/public", "task.timed_questions=0", "task.examples=0"]
    (tmp_path / "public").mkdir()
    for first, expected in [(0, 1), (0, 0), (5, 1)]:
        for number in range(3):
            scene(first + number)[0].save(tmp_path / f"public/{number}.png")
        result = bodhi("-m", "task=prune", *on_disk(tmp_path_factory), *options)
        assert result.status == 0 and f"{expected} cells to run" in result.output


def test_the_jobs_mlflow_variables_hold_for_the_parent_too(bodhi, monkeypatch):
    assert bodhi(*GRID[:3], "seed=0,1", "+hydra.job.env_set.MLFLOW_EXPERIMENT_NAME=mine").status == 0
    assert not bodhi.store.search("")
    monkeypatch.setenv("MLFLOW_EXPERIMENT_NAME", "mine")
    assert len(bodhi.store.search("")) == 3
