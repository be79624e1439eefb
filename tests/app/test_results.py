"""`load_results`, and what a sweep says of its flagged cells."""

import re
import shutil

import pandas as pd
import pytest
import torch

import bodhi_exp
from bodhi_exp.core.errors import InputError
from tests.training.small import on_disk, scene

QUICK = ["dataset=synthetic", "replicates=0"]


def test_a_sweep_and_a_workdir_load_with_settings_metrics_and_places(bodhi, tmp_path):
    sweep, single = (
        bodhi("-m", *QUICK, "epsilon=0.5,2", "K=3,0"),
        bodhi(*QUICK, "seed=7", folder=tmp_path / "away"),
    )
    bodhi(*QUICK, "dry_run=true")
    bodhi("task=report")
    table = bodhi_exp.load_results(sweep.folder)
    assert table[["epsilon", "K", "status"]].to_numpy().tolist() == [
        [e, k, status] for e in (0.5, 2) for k, status in ((3, "FINISHED"), (0, "FAILED"))
    ]
    for row in table[table.status == "FINISHED"].itertuples():
        assert row.rmse == bodhi.store.client.get_run(row.run_id).data.metrics["rmse"]
        assert (row.verdict, row.mechanism, row.folder[-7:]) == (
            "consistent",
            "laplace",
            f"cell00{row.Index}",
        )

    everything = bodhi_exp.load_results(str(bodhi.workdir))
    (alone,) = everything[everything.sweep.isna()].itertuples()
    assert len(everything) == 5 and everything.run_id.is_unique
    assert (alone.seed, alone.rmse, alone.folder) == (7, single.metrics["rmse"], str(single.folder))

    copied = bodhi_exp.load_results(shutil.copytree(sweep.folder, tmp_path / "copy"))
    pd.testing.assert_frame_equal(*(one.drop(columns=["folder", "sweep"]) for one in (copied, table)))
    with pytest.raises(InputError, match="holds no run"):
        bodhi_exp.load_results(tmp_path / "copy/.cells")


def test_flagged_cells_are_named_with_their_reason_and_a_link(bodhi):
    result = bodhi("-m", *QUICK, "mechanism=laplace,broadcast")
    assert "Flagged, mechanism=broadcast: mismatch. Independence" in " ".join(result.output.split())
    assert str(result.folder / "cell001/report.html") in result.output and "cell000" not in result.output
    for folder in (result.folder, bodhi("task=report").folder):
        page = (folder / "report.html").read_text()
        (link,) = re.findall('<a href="(.*?)">mechanism=broadcast</a>: mismatch. Independence', page)
        assert (folder / link).resolve() == result.folder / "cell001/report.html"
    assert "href" not in (result.folder / "summary.html").read_text()

    parent, *_ = bodhi.store.search("tags.`bodhi.kind` = 'sweep'")
    shown = re.findall(
        rf"path=(\S+?)&run_uuid={parent.info.run_id}\)", parent.data.tags["mlflow.note.content"]
    )
    assert shown and set(shown) <= {
        file.path for file in bodhi.store.client.list_artifacts(parent.info.run_id)
    }
    (cell,) = bodhi.store.search("tags.verdict = 'mismatch'")
    assert cell.data.tags["mlflow.note.content"].startswith("**Mismatch")


def test_saved_results_load_alone_and_beside_runs(bodhi, tmp_path):
    images = [scene(seed)[0] for seed in range(8)]
    torch.manual_seed(0)
    result = bodhi_exp.measure_leakage(torch.nn.Conv2d(3, 4, 4, 4), images, attacks="reidentify", size=16)
    run = bodhi(*QUICK, "log_full_report=true")
    (second := bodhi.workdir / "saved/artifacts").mkdir(parents=True)
    (second / "config.yaml").write_text("mine: 1")
    for folder in (first := bodhi.workdir / "saved/a", second):
        result.save(folder)
    (row,) = bodhi_exp.load_results(first).itertuples()
    assert (row.reidentify_top1, row.status) == (result["reidentify"].metrics["top1"], "FINISHED")
    assert bodhi_exp.load_results(first.parent).folder.tolist() == [str(first), str(second)]
    assert bodhi_exp.load_results(bodhi.workdir).folder.tolist() == [str(run.folder), str(first), str(second)]


def test_a_sweep_over_attacks_shows_each_ones_own_score(bodhi, small_siglip, tmp_path_factory, monkeypatch):
    monkeypatch.setenv("COLUMNS", "80")
    data = [*on_disk(tmp_path_factory)[-2:], "attack.layer=middle", small_siglip[0]]
    result = bodhi("-m", "task=attack", "attack=inversion,reidentify", "attack.side=8", *data)
    table = pd.read_csv(result.folder / "table.csv", keep_default_na=False).set_index("attack")
    assert list(table)[1:3] == ["likeness", "top1"]
    assert table.top1["inversion"] == table.likeness["reidentify"] == ""
    for attack, score in table.index.to_series().map({"inversion": "likeness", "reidentify": "top1"}).items():
        cells = [cell.strip() for cell in re.search(f"│ {attack} .*", result.output)[0].split("│")]
        assert cells[3] == table[score][attack] != "n/a" and cells[4] == table.conclusion[attack]
