"""What a release stored still opens, and the same seeds still give its numbers."""

import json
import shutil

import pandas as pd
import pytest
import torch
from safetensors.torch import load_file

import bodhi_exp
from bodhi_exp.app.main import run
from bodhi_exp.app.tracking.store import Store, tracking_uri
from bodhi_exp.core.errors import InputError
from bodhi_exp.core.manifest import Format
from bodhi_exp.reporting.folder import RUN_FOLDER
from tests.conftest import contents
from tests.release.commands import DATA, DTP, MODEL, NOISE, RUNS, SWEEP

MAY_DIFFER = ("_ms", "seconds", "adapter", "checkpoint")  # times and places
# These intervals were too narrow for so few images, such as [0, 0] for a change that none of them showed.
WIDENED = ("auc", "balanced_accuracy", "tpr_", "accuracy", "gain", "lead_", "retained", "annotated_")


def stored(release, name):
    return RUN_FOLDER.read(release / "runs" / name / "metrics.json")


def assert_same_numbers(found, expected):
    def compared(name):
        return (
            not name.endswith(MAY_DIFFER)
            and not (name == "epsilon_declared" and found[name] is None)  # where only a scale was
            and not (name.startswith(WIDENED) and name.endswith(("_low", "_high")))
        )

    for name, value in expected.items():
        if name.startswith(WIDENED[3:]) and name.endswith("_low") and value is not None:
            high = name.removesuffix("low") + "high"
            assert found[name] <= value + 2e-3 and found[high] >= expected[high] - 2e-3, name
    expected = {name: value for name, value in expected.items() if compared(name)}
    numbers = {name: value for name, value in expected.items() if isinstance(value, float)}
    assert {name: found[name] for name in numbers} == pytest.approx(numbers, rel=2e-3, abs=1e-5)
    assert all(found[name] == value for name, value in expected.items() if name not in numbers)


@pytest.mark.parametrize("name", RUNS)
def test_a_small_run_gives_the_releases_numbers(release, bodhi, name):
    # A new pruner is taught more by default.
    as_released = ["task.borrowed_questions=0", "task.off_topic=false"] if name == "pruner" else []
    result = bodhi(*RUNS[name], *as_released)
    assert_same_numbers(result.metrics, stored(release, name))
    for table in (release / "runs" / name).glob("*.csv"):
        old, new = pd.read_csv(table), pd.read_csv(result.folder / table.name)
        assert set(old) <= set(new)
        for column in {"prediction", "prediction_before", "kept"} & set(old):
            assert new[column].equals(old[column])
    for weights in (release / "runs" / name).glob("adapter/*.safetensors"):
        torch.testing.assert_close(
            load_file(result.folder / "adapter" / weights.name), load_file(weights), rtol=0, atol=2e-3
        )


@pytest.mark.parametrize("name", ["audit", "pruner", "prune", "u_shaped", "membership"])
def test_its_run_is_repeated_from_its_folder(release, bodhi, name):
    assert_same_numbers(bodhi("--rerun", f"runs/{name}").metrics, stored(release, name))


def test_a_new_run_into_its_folder_keeps_all_of_it_aside(release, bodhi):
    before = contents(folder := release / "runs/audit")
    assert bodhi("--rerun", folder, "epsilon=5", folder=folder).metrics["epsilon_hat"] == pytest.approx(
        5, rel=0.1
    )
    assert contents(folder / "earlier/1") == before


@pytest.mark.parametrize("name", ["split", "u_shaped", "federated"])
def test_fine_tuning_resumes_from_its_checkpoint_and_leaves_it_as_it_was(release, bodhi, name):
    for last in (folder := release / "runs" / name).glob("checkpoint/*/*-0002.safetensors"):
        last.unlink()
    before = {path: path.read_bytes() for path in folder.rglob("*.*")}
    resumed = bodhi(*RUNS[name], f"task.resume={folder}")
    assert "Round 2" in resumed.output and "Round 1" not in resumed.output
    assert_same_numbers(resumed.metrics, stored(release, name))
    assert before == {path: path.read_bytes() for path in folder.rglob("*.*")}
    other = bodhi(*RUNS[name], f"task.resume={folder}", "codec=int8")
    assert other.status == 2 and "codec.bits=None (now 8)" in other.output


def test_its_recording_is_attacked_as_a_new_one_is(release, bodhi):
    attack = ["task=attack", "attack=inversion", "attack.side=16", *MODEL, *DATA, *DTP, *NOISE]
    old, new = (
        bodhi(*attack, f"recording='{folder}'") for folder in ("runs/split", bodhi(*RUNS["split"]).folder)
    )
    assert old.metrics["psnr"] == pytest.approx(new.metrics["psnr"], abs=0.01)
    assert "codec.bits=None (now 4)" in bodhi(*attack, "recording=runs/split", "codec=int4").output


def test_its_sweep_reports_and_its_command_runs_on_in_the_same_store(release, capsys):
    cells = pd.read_csv(release / "runs/sweep/cells.csv")
    shutil.rmtree(release / "runs/sweep")
    assert run(["task=report", "hydra.run.dir=again"]) == 0
    pd.testing.assert_frame_equal(pd.read_csv(release / "again/cells.csv"), cells)
    store = Store(tracking_uri(release / "outputs"), release / "outputs")
    old = {one.info.run_id: one.data.metrics for one in store.search("")}
    assert run([*SWEEP, "hydra.sweep.dir=later"]) == 0, capsys.readouterr()
    pd.testing.assert_frame_equal(pd.read_csv(release / "later/cells.csv")[cells.columns], cells, rtol=2e-3)
    assert len(old) == len(RUNS) + 5 and all(store.client.get_run(n).data.metrics == old[n] for n in old)


def test_its_sweep_and_its_workdir_load_as_tables(release):
    cells, sweep = pd.read_csv(release / "runs/sweep/cells.csv"), bodhi_exp.load_results("runs/sweep")
    pd.testing.assert_frame_equal(sweep[["epsilon", "seed", "bas"]], cells[["epsilon", "seed", "bas"]])
    table = bodhi_exp.load_results("outputs").set_index("folder")
    assert len(table) == len(RUNS) + 4 and table.run_id.notna().all()
    assert table.bas[table.index.str.endswith("runs/audit")].tolist() == [stored(release, "audit")["bas"]]


def test_an_older_version_goes_through_every_upgrade_and_a_newer_one_is_refused(tmp_path):
    upgrades = [lambda c: c | {"steps": [*c["steps"], 2]}, lambda c: c | {"steps": [*c["steps"], 3]}]
    for known, expected in enumerate([[2, 3], [3], []]):
        Format("kind", upgrades[:known]).write(path := tmp_path / "a.json", {"steps": []})
        assert Format("kind", upgrades).read(path) == {"format": "kind", "version": 3, "steps": expected}
        assert json.loads(path.read_text())["version"] == known + 1
    with pytest.raises(InputError, match="version 3, and this release reads up to 1: upgrade"):
        Format("kind").read(path)
    with pytest.raises(InputError, match="not of the format other"):
        Format("other").read(path)
