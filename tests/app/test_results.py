"""`load_results`, and what a sweep says of its flagged cells."""

import re
import shutil

import pandas as pd
import pytest

import bodhi_exp
from bodhi_exp.core.errors import InputError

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
