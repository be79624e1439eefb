"""Hydra's own features, as its manual describes them."""

import json
import os
import subprocess

import pandas as pd
import pytest
import yaml
from hydra.errors import MissingConfigException

from bodhi_exp.app.config.mistakes import compose_leniently
from bodhi_exp.app.config.sources import PRESETS
from bodhi_exp.app.main import run
from tests.app.processes import RUN, finish, start

QUICK = ["dataset=synthetic", "replicates=0"]


def diary(folder):
    return [f"+hydra.callbacks.diary={{_target_:hydra_parts.Diary,file:'{folder}/diary.txt'}}"]


def seen(folder):
    return json.loads((folder / "seen.json").read_text())


WITNESS = [
    *QUICK, "mechanism=witness", "hydra.job.chdir=true",
    "+mechanism.origin=${hydra:runtime.cwd}", "+mechanism.variable_then=${oc.env:MINE}",
]  # fmt: skip


def test_a_single_run_has_callbacks_its_folder_its_variables_and_hydras_values(bodhi, parts, tmp_path):
    result = bodhi(
        *parts, *WITNESS, *diary(tmp_path), "hydra.output_subdir=.hydra", "+hydra.job.env_set.MINE=set0"
    )
    assert (tmp_path / "diary.txt").read_text().split("\n") == [
        "run_start",
        "job_start",
        "job_end COMPLETED",
        "run_end",
        "",
    ]
    expected = {"arguments": [], "origin": f"str {tmp_path}", "variable_then": "str set0", "variable": "set0"}
    assert seen(result.folder) == expected and "MINE" not in os.environ
    assert "mechanism=witness" in yaml.safe_load((result.folder / ".hydra/overrides.yaml").read_text())


@pytest.mark.parametrize("launcher", ["basic", "joblib", "submitit_local"])
def test_so_has_a_sweep_under_every_launcher_and_it_ends_as_a_serial_one(bodhi, parts, tmp_path, launcher):
    grid = [*parts, "-m", *WITNESS, "seed=0,1", "+mechanism.number=${hydra:job.num}", "K=2,0"]
    grid.append("+hydra.job.env_set.MINE=set${hydra:job.num}")
    options = [
        f"hydra/launcher={launcher}",
        "hydra.sweep.subdir=${hydra.job.num}_seed${seed}",
        *diary(tmp_path),
    ]
    options += ["hydra.launcher.n_jobs=2"] * (launcher == "joblib")
    status, errors = finish(
        start(*grid, *options, f"workdir='{bodhi.workdir.name}'", "hydra.sweep.dir=sweep")
    )
    assert status == 2 and "2 of 4 cells failed" in errors, errors
    for number, seed in [(0, 0), (2, 1)]:  # the cells between them fail their check, and are never launched
        found = seen(tmp_path / f"sweep/{number}_seed{seed}")
        assert (found["number"], found["origin"]) == (f"int {number}", f"str {tmp_path}")
        assert found["variable"] == f"set{number}"
    first, *events, last = (tmp_path / "diary.txt").read_text().splitlines()
    assert (first, last) == ("multirun_start", "multirun_end")
    assert sorted(events) == ["job_end COMPLETED"] * 2 + ["job_start"] * 2
    assert len(bodhi.store.search("")) == 5
    serial = bodhi(*grid, "force=true")
    pd.testing.assert_frame_equal(
        *(pd.read_csv(f / "summary.csv") for f in (tmp_path / "sweep", serial.folder))
    )


def test_a_callback_is_told_of_a_failed_job_and_of_the_end(bodhi, parts, tmp_path):
    failing = [*parts, *QUICK, *diary(tmp_path), "mechanism=skipped_layer", "mechanism.layer=9"]
    assert (bodhi(*failing).status, bodhi(*failing, "-m").status) == (2, 2)
    events = (tmp_path / "diary.txt").read_text().splitlines()
    assert events[2:4] == ["job_end FAILED", "run_end"] and events[6:] == ["job_end FAILED", "multirun_end"]


def test_relative_paths_and_the_store_stay_where_they_are_under_chdir(bodhi, parts, tmp_path):
    import numpy as np

    for name, scale in {"clean": 0, "observed": 10}.items():
        np.save(tmp_path / f"{name}.npy", np.random.default_rng(0).laplace(0, scale, (200, 16)))
    files = ["dataset=arrays", "dataset.clean=clean.npy", "dataset.observed=observed.npy", "replicates=0"]
    assert bodhi(*files, "hydra.job.chdir=true").metrics["verdict"] == "consistent"


@pytest.mark.parametrize(
    ("node", "expected"),
    [
        ("_args_: [1, two]", {"arguments": [1, "two"]}),
        (
            "_recursive_: false\ninner: {_target_: nowhere.Thing}",
            {"inner": "DictConfig {'_target_': 'nowhere.Thing'}"},
        ),
        ("_convert_: none\nitems: [1]", {"items": "ListConfig [1]"}),
        ("_convert_: all\nitems: [1]", {"items": "list [1]"}),
        ("items: [1]", {"items": "list [1]"}),
        ("inner: {_target_: builtins.pow, _args_: [2, 5]}", {"inner": "int 32"}),
    ],
)
def test_instantiates_keywords(bodhi, parts, tmp_path, node, expected):
    (tmp_path / "parts/mechanism/witness.yaml").write_text(f"_target_: hydra_parts.Witness\n{node}")
    assert bodhi(*parts, *QUICK, "mechanism=witness").status == 0
    assert expected.items() <= seen(tmp_path).items()


@pytest.mark.parametrize(("name", "header"), [("mine", True), ("mine", False), ("table4", False)])
def test_a_copied_preset_works_under_any_name_with_or_without_its_package_line(
    bodhi, parts, tmp_path, name, header
):
    text = (PRESETS / "table4.yaml").read_text().replace("range(5)", "7").partition("\n")[2]
    (tmp_path / f"parts/experiment/{name}.yaml").write_text("# @package _global_\n" * header + text)
    assert "2 of 2 cells are ready" in bodhi(*parts, f"experiment={name}", "dry_run=true").output


def test_a_preset_that_hydra_would_ignore_is_refused(bodhi, parts, tmp_path):
    (tmp_path / "parts/experiment/mine.yaml").write_text("epsilon: 5")
    result = bodhi(*QUICK, f"hydra.searchpath=['file://{tmp_path}/parts']", "experiment=mine")
    assert result.status == 2 and "@package _global_" in result.output


def test_a_main_config_of_ones_own_can_extend_ours(bodhi, parts, tmp_path):
    (tmp_path / "parts/mine.yaml").write_text("defaults: [config, _self_]\nepsilon: 5")
    assert bodhi(*parts, "-cn", "mine", *QUICK).metrics["epsilon_hat"] == pytest.approx(5, rel=0.1)


def test_cells_that_would_share_a_folder_are_refused(bodhi):
    result = bodhi("-m", *QUICK, "seed=0,1", "hydra.sweep.subdir=${epsilon}")
    assert result.status == 2 and "hydra.job.num" in result.output and not result.folder.exists()


def test_a_sweep_over_a_glob_in_batches_named_by_its_overrides(bodhi):
    names = ["hydra.sweep.subdir=${hydra.job.override_dirname}", "hydra.sweeper.max_batch_size=1"]
    left_out = "hydra.job.config.override_dirname.exclude_keys=[workdir,dataset,replicates]"
    result = bodhi(*QUICK, "-m", "reference=glob(*a*,exclude=auto)", "seed=0,1", *names, left_out)
    expected = {f"reference={name},seed={seed}" for name in ("gaussian", "laplace") for seed in (0, 1)}
    assert {path.parent.name for path in result.folder.glob("*/metrics.json")} == expected


@pytest.mark.parametrize(
    ("typed", "offered"),
    [
        ("eps", "epsilon="),
        ("experiment=abl", "experiment=ablation_grid"),
        ("task=attack attack.cr", "attack.crop="),
    ],
)
def test_tab_completion(typed, offered):
    environment = {**os.environ, "COMP_LINE": f"python run.py {typed}"}
    done = subprocess.run(
        [*RUN, "-sc", "query=bash"], env=environment, capture_output=True, text=True, check=True
    )
    assert done.stdout.split() == [offered]


def test_hydras_flags_go_anywhere_among_the_overrides(bodhi):
    result = bodhi("epsilon=3", "--cfg", "job", "mechanism=gaussian", "--resolve", "-p", "mechanism")
    assert yaml.safe_load(result.output).items() >= {"epsilon": 3, "family": "gaussian"}.items()


OPTUNA = ["-m", "hydra/sweeper=optuna", *QUICK, "hydra.sweeper.n_jobs=1", "hydra.sweeper.sampler.seed=1"]


def test_optuna_chooses_by_the_named_metric_with_its_trials_under_one_parent(bodhi):
    result = bodhi(*OPTUNA, "epsilon=interval(0.5,5)", "objective=deviation", "hydra.sweeper.n_trials=4")
    (parent,) = bodhi.store.search("tags.`bodhi.kind` = 'sweep'")
    trials = {float(run.data.params["epsilon"]): run for run in bodhi.store.children(parent.info.run_id)}
    best = yaml.safe_load((result.folder / "optimization_results.yaml").read_text())
    assert result.status == 0 and parent.info.status == "FINISHED" and len(trials) == 4
    assert best["best_params"]["epsilon"] == max(trials)  # the least noise
    assert best["best_value"] == trials[max(trials)].data.metrics["deviation"]
    assert f"The best trial has epsilon={max(trials)}" in " ".join(result.output.split())
    assert (bodhi("task=report").folder / "summary.csv").read_text() == (
        result.folder / "summary.csv"
    ).read_text()


def test_optuna_needs_a_real_metric_and_may_be_told_to_outlive_failed_trials(bodhi):
    assert "add objective=NAME" in bodhi(*OPTUNA, "K=2,3").output
    misnamed = bodhi(*OPTUNA, "K=2,3", "objective=deviaton")
    assert misnamed.status == 2 and "Nearest: deviation" in misnamed.output
    lenient = ["hydra.sweeper.max_failure_rate=1", "hydra.sweeper.n_trials=4", "hydra/sweeper/sampler=random"]
    result = bodhi(*OPTUNA, "K=0,2", "objective=deviation", *lenient)
    failed = (pd.read_csv(result.folder / "cells.csv").K == 0).sum()
    assert result.status == 2 and 0 < failed < 4 and f"{failed} of 4 cells failed" in result.output
    assert "best trial has K=2" in result.output


def test_hydras_basic_sweeper_gives_the_same_summary(bodhi):
    ours, theirs = (bodhi("-m", *QUICK, "seed=0,1", *more) for more in ([], ["hydra/sweeper=basic"]))
    assert (theirs.folder / "summary.csv").read_text() == (ours.folder / "summary.csv").read_text()


def test_without_its_extra_the_optuna_sweeper_is_named(compose):
    def lacking(overrides):
        if overrides:
            raise MissingConfigException("Could not find it", options=["basic", "grid"])
        return compose([])

    (problem,) = compose_leniently(lacking, ["hydra/sweeper=optuna"])[1].values()
    assert 'pip install ".[optuna]"' in problem


def test_the_quick_help_is_hydras_own(parts, capsys):
    texts = []
    for overrides in ([], ["seed=0"]):  # with an override, Hydra writes it
        assert run([*parts, *overrides, "--help"]) == 0
        texts.append(capsys.readouterr().out)
    assert texts[0] == texts[1] and "witness" in texts[0]
