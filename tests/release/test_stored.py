"""What a release stored still opens, and the same seeds still give its numbers."""

import json
import re
import shutil

import pandas as pd
import pytest
import torch
from safetensors.torch import load_file

import bodhi_exp
from bodhi_exp.app.main import run
from bodhi_exp.app.tracking.record import RunRecord
from bodhi_exp.app.tracking.store import Store, tracking_uri
from bodhi_exp.core.errors import InputError
from bodhi_exp.core.manifest import Format
from bodhi_exp.reporting.folder import RUN_FOLDER
from tests.fixtures import contents
from tests.release.commands import DATA, DTP, MODEL, NOISE, PCA, RUNS, SWEEP
from tests.release.conftest import FIRST, SECOND, of, runs

MAY_DIFFER = ("_ms", "seconds", "adapter", "checkpoint")  # times and places
# These intervals were too narrow for so few images, such as [0, 0] for a change that none of them showed.
WIDENED = ("auc", "balanced_accuracy", "tpr_", "accuracy", "gain", "lead_", "retained", "annotated_")
# The settings that a run needs today to be the release's: a pruner is taught more and chooses otherwise, and a
# projection sees more.
AS_RELEASED = {
    "pruner": ["task.borrowed_questions=0", "task.off_topic=false"],
    "prune": ["pruning.bonus=volume"],
    "split": ["pruning.bonus=volume"],
    "projected": ["codec.tokens_per_channel=0"],
}


def stored(release, name):
    return RUN_FOLDER.read(release / "runs" / name / "metrics.json")


def single_runs(release):
    return sum((release / "runs" / name).is_dir() for name in RUNS)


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


@runs({FIRST: [name for name in RUNS if name != "projected"]})
def test_a_small_run_gives_the_releases_numbers(release, bodhi, name):
    result = bodhi(*RUNS[name], *AS_RELEASED.get(name, []))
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


@runs({FIRST: ["audit", "pruner", "prune", "u_shaped", "membership"], SECOND: ["prune", "projected"]})
def test_its_run_is_repeated_from_its_folder(release, bodhi, name):
    assert_same_numbers(bodhi("--rerun", f"runs/{name}").metrics, stored(release, name))


def test_a_new_run_into_its_folder_keeps_all_of_it_aside(release, bodhi):
    def held(folder):
        """A record is written again, in today's version, to say where its run now lies."""
        files, record = contents(folder), RunRecord.read(folder)
        if record:
            del record.tags["folder"]
            files["job.json"] = record
        return files

    before = held(folder := release / "runs/audit")
    assert bodhi("--rerun", folder, "epsilon=5", folder=folder).metrics["epsilon_hat"] == pytest.approx(
        5, rel=0.1
    )
    assert held(folder / "earlier/1") == before


@runs({FIRST: ["split", "u_shaped", "federated"], SECOND: ["split", "federated", "projected"]})
def test_fine_tuning_resumes_from_its_checkpoint_and_leaves_it_as_it_was(release, bodhi, name):
    for last in (folder := release / "runs" / name).glob("checkpoint/*/*-0002.safetensors"):
        last.unlink()
    before = {path: path.read_bytes() for path in folder.rglob("*.*")}
    command = [*RUNS[name], *AS_RELEASED.get(name, []), f"task.resume={folder}"]
    resumed = bodhi(*command)
    assert "Round 2" in resumed.output and "Round 1" not in resumed.output
    assert_same_numbers(resumed.metrics, stored(release, name))
    assert before == {path: path.read_bytes() for path in folder.rglob("*.*")}
    other = bodhi(*command, "codec.bits=2" if name == "projected" else "codec=int2")
    assert other.status == 2 and re.search(r"codec.bits=\w+ \(now 2\)", other.output)


@of(SECOND)
def test_what_it_stored_behind_a_projection_is_used_with_that_projection_only(release, bodhi):
    attack = ["task=attack", "attack=reidentify", *MODEL, *DATA, *PCA, "paradigm=split"]
    replay = [*attack, "recording=runs/projected"]
    shutil.copytree("runs/projected/adapter", "elsewhere/adapter")
    for command, remedy in [
        ([*RUNS["projected"], "task.resume=runs/projected"], "codec.tokens_per_channel=0"),
        (replay, "codec.tokens_per_channel=0"),
        ([*attack, "adapter=runs/projected"], "codec.tokens_per_channel=0"),
        ([*attack, "adapter=elsewhere/adapter"], "the codec of its run"),
    ]:
        refused = bodhi(*command)
        assert refused.status == 2 and remedy in " ".join(refused.output.split()), refused.output
    assert bodhi(*replay, *AS_RELEASED["projected"]).metrics["top1"] == 1
    assert bodhi(*attack, "adapter=elsewhere/adapter", *AS_RELEASED["projected"]).status == 0


@of(SECOND)
def test_its_list_of_members_gives_its_attack_the_same_candidates(release, bodhi):
    assert_same_numbers(bodhi(*RUNS["membership"]).metrics, stored(release, "membership"))


@of(FIRST)
def test_its_recording_is_attacked_as_a_new_one_is(release, bodhi):
    attack = [
        "task=attack",
        "attack=inversion",
        "attack.side=16",
        *MODEL,
        *DATA,
        *DTP,
        *AS_RELEASED["split"],
        *NOISE,
    ]
    old, new = (
        bodhi(*attack, f"recording='{folder}'")
        for folder in ("runs/split", bodhi(*RUNS["split"], *AS_RELEASED["split"]).folder)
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
    assert len(old) == single_runs(release) + 5 and all(
        store.client.get_run(n).data.metrics == old[n] for n in old
    )


def test_its_sweep_and_its_workdir_load_as_tables(release):
    cells, sweep = pd.read_csv(release / "runs/sweep/cells.csv"), bodhi_exp.load_results("runs/sweep")
    pd.testing.assert_frame_equal(sweep[["epsilon", "seed", "bas"]], cells[["epsilon", "seed", "bas"]])
    table = bodhi_exp.load_results("outputs").set_index("folder")
    assert len(table) == single_runs(release) + 4 and table.run_id.notna().all()
    assert table.bas[table.index.str.endswith("runs/audit")].tolist() == [stored(release, "audit")["bas"]]


@of(SECOND)
def test_a_result_that_it_saved_from_python_loads(release):
    saved = json.loads((release / "saved/metrics.json").read_text())
    assert bodhi_exp.load_results("saved")["reidentify_top1"].tolist() == [saved["reidentify_top1"]]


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


def test_what_it_trained_is_refused_under_llavas_present_prompt_and_geometry(release, bodhi):
    for command in (
        RUNS["prune"],
        RUNS["membership"],
        [*RUNS["federated"], "task.resume=runs/federated"],
    ):
        result = bodhi(*(one for one in command if not one.startswith(("vlm.system_prompt", "vlm.aspect"))))
        assert result.status == 2 and "vlm.aspect=" in result.output, result.output
