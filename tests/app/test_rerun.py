"""`--rerun FOLDER`."""

import shutil

import numpy as np
import pandas as pd
import pytest
import yaml

from tests.app.test_hydra import seen

QUICK = ["dataset=synthetic", "replicates=0"]


def settings(result):
    return yaml.safe_load((result.folder / "config.yaml").read_text())


def test_it_repeats_a_run_and_further_overrides_reach_the_components(bodhi):
    own = ["mechanism=wrong_scale", "mechanism.factor=0.7", "epsilon=2", "concepts=['a b',c]", "seed=4"]
    first = bodhi(*QUICK, *own)
    again = bodhi("--rerun", first.folder)
    assert again.metrics == first.metrics and settings(again) == settings(first)
    for further in (["epsilon=5"], ["seed=1", "mechanism.factor=0.2"]):
        assert bodhi("--rerun", first.folder, *further).metrics == bodhi(*QUICK, *own, *further).metrics
    other = bodhi("--rerun", first.folder, "mechanism=gaussian")
    assert other.metrics == bodhi(*QUICK, "mechanism=gaussian", "epsilon=2", "seed=4").metrics


def test_an_injected_fault_stays_when_the_declaration_changes(bodhi):
    first = bodhi(*QUICK, "mechanism.epsilon=0.1")
    assert bodhi("--rerun", first.folder, "epsilon=0.01").metrics["verdict"] == "under_noised"


def test_it_repeats_a_sweep_or_one_cell_or_sweeps_over_a_run(bodhi):
    first = bodhi("-m", *QUICK, "epsilon=1,2")
    cells = pd.read_csv(first.folder / "cells.csv")
    pd.testing.assert_frame_equal(pd.read_csv(bodhi("--rerun", first.folder).folder / "cells.csv"), cells)
    assert bodhi("--rerun", first.folder / "cell001").metrics["rmse"] == pytest.approx(cells.rmse[1])
    swept = bodhi("--rerun", first.folder / "cell001", "-m", "epsilon=1,2")
    assert pd.read_csv(swept.folder / "cells.csv").rmse.equals(cells.rmse)


def test_it_finds_the_users_parts_and_relative_paths_from_another_folder(
    bodhi,
    parts,
    small_siglip,
    tmp_path,
    monkeypatch,
):
    shutil.copytree(small_siglip[0].partition("=")[2], tmp_path / "model")
    first = bodhi(*parts, *small_siglip, "backbone.name=model", "mechanism=witness", "+mechanism.size=3")
    (tmp_path / "parts/mechanism/witness.yaml").write_text("_target_: hydra_parts.Witness\nlater: 1")
    (elsewhere := tmp_path / "elsewhere").mkdir()
    monkeypatch.chdir(elsewhere)
    assert bodhi("--rerun", first.folder).metrics["sensitive_vectors"] == first.metrics["sensitive_vectors"]
    assert seen(elsewhere) == seen(tmp_path)  # as it ran, not as its file has since become


def test_a_folder_without_a_run_and_another_task_are_refused(bodhi, tmp_path):
    assert "has no run's config.yaml" in bodhi("--rerun", tmp_path).output
    assert "keeps the run's task" in bodhi("--rerun", bodhi(*QUICK).folder, "task=prune").output


def test_a_sweep_keeps_its_main_config_and_its_relative_paths(bodhi, parts, tmp_path, monkeypatch):
    (tmp_path / "parts/mine.yaml").write_text("defaults: [config, _self_]\nepsilon: 7.0")
    for name, scale in {"clean": 0, "a": 1 / 7, "b": 1}.items():
        np.save(tmp_path / f"{name}.npy", np.random.default_rng(0).laplace(0, scale, (200, 16)))
    files = ["dataset=arrays", "dataset.clean=clean.npy", "dataset.observed=a.npy,b.npy", "replicates=0"]
    first = bodhi(*parts, "-cn", "mine", "-m", *files)
    monkeypatch.chdir(tmp_path / "parts")
    cells = pd.read_csv(bodhi("--rerun", first.folder).folder / "cells.csv")
    assert cells.verdict.tolist() == ["consistent", "over_noised"]


def test_it_keeps_a_named_control_and_the_jobs_variables(bodhi, parts, tmp_path):
    control = bodhi("task=attack", "mechanism=none", "epsilon=1", "dry_run=true")
    assert bodhi("--rerun", control.folder, "dry_run=true").status == 0
    first = bodhi(*parts, *QUICK, "mechanism=witness", "+hydra.job.env_set.MINE=1")
    (tmp_path / "seen.json").unlink()
    assert bodhi("--rerun", first.folder).status == 0 and seen(tmp_path)["variable"] == "1"
