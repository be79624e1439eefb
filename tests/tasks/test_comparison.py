"""The one way to compare: layers, defences and seeds, from Python and from the command line."""

import os
import re
import shutil
import sys

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats
from scipy.spatial.distance import pdist

import bodhi_exp
from bodhi_exp.core.errors import InputError
from bodhi_exp.reporting.comparison.page import comparison_page, readable
from bodhi_exp.reporting.comparison.plot import DIAMETER, comparison_figure, spread_out
from bodhi_exp.reporting.comparison.table import Compared, Leak, unbeaten
from bodhi_exp.reporting.folder import Row
from tests.app.processes import finish, start
from tests.backbones.graphs import Classifier, export
from tests.tasks.test_shipping import IMAGES, drown, measure, photos  # noqa: F401


def row(defence, top1, conclusion="leaks", doubt="", seed=0, reach=0.01, **more):
    metrics = {
        "bytes": 100, "accuracy": 0.8, "accuracy_low": 0.7, "accuracy_high": 0.9, "accuracy_baseline": 0.5,
        "found_attack_title": "Found", "found_scores": "top1", "found_conclusion": conclusion, "found_doubt": doubt,
        "found_top1": top1, "found_top1_low": max(0, top1 - reach), "found_top1_high": top1 + reach,
        "found_top1_baseline": 0.04, "found_top1_works": int(conclusion == "leaks"),
    }  # fmt: skip
    return Row({"layer": "last", "defence": defence, "strength": "", "seed": seed}, metrics | more)


@given(st.lists(st.tuples(*[st.integers(0, 3)] * 3), min_size=1, max_size=8))
def test_a_setting_is_unbeaten_unless_another_is_as_good_everywhere_and_differs(points):
    table = pd.DataFrame(points)
    beaten = [any(o != p and o[0] >= p[0] and o[1] <= p[1] and o[2] <= p[2] for o in points) for p in points]
    assert (~unbeaten(table[0], [table[1], table[2]])).tolist() == beaten


@pytest.mark.parametrize(
    ("title", "score", "label"),
    [
        ("Inversion", "psnr_region", "Inversion, sensitive regions: PSNR (dB)"),
        ("Re-identification", "top1_region", "Same-photo region matching: top-1"),
        ("Legibility", "digits", "Legibility: digits read"),
    ],
)
def test_only_a_score_of_the_sensitive_regions_is_labelled_so(title, score, label):
    assert Leak("", title, score).label == label


def test_an_interval_spans_the_seeds_and_the_pictures_and_one_leaking_seed_is_a_leak():
    values = [0.4, 0.5, 0.48]
    rows = [row("varies", value, seed=seed) for seed, value in enumerate(values)]
    rows += [row("steady", 0.5, seed=seed, reach=0.2) for seed in range(3)]
    rows += [
        row("once", 0.1 * seed, "leaks" if seed == 2 else "not detected", seed=seed) for seed in range(3)
    ]
    table = Compared(rows).table.set_index("defence")
    ends = table[["found_top1_low", "found_top1_high"]]
    assert tuple(ends.loc["varies"]) == pytest.approx(
        stats.t.interval(0.95, 2, np.mean(values), stats.sem(values))
    )
    assert tuple(ends.loc["steady"]) == pytest.approx((0.3, 0.7)) and ends.loc["once"].iloc[0] == 0
    assert table["found_conclusion"]["once"] == "leaks" and set(table["seeds"]) == {3}


def test_a_score_that_may_be_too_low_is_marked_and_earns_no_rank_and_a_hollow_marker():
    rows = [
        row("none", 1.0),
        row("b", 0.8, doubt="a reason"),
        row("c", 0.0, "no conclusion", "a reason"),
        row("d", 0.0, "no conclusion"),
        row("e", 0.05, "not detected"),
    ]
    compared = Compared(rows)
    cells = readable(compared, compared.leaks)["Found: top-1"].str.replace(r" \[.*\]", "", regex=True)
    assert cells.tolist() == [
        "1.00",
        "0.80, may be higher",
        "0.00, no conclusion",
        "0.00, no conclusion",
        "0.05",
    ]
    assert compared.table["unbeaten"].tolist() == [False] * 4 + [True]
    hollow = [text.get_color() != "white" for text in comparison_figure(compared).axes[0].texts]
    assert hollow == [False, True, True, True, False]
    assert "The lowest that counts is 0.05 (e)" in " ".join(comparison_page(compared, "c", [], []).lead)


@pytest.mark.parametrize(
    ("changes", "reason"),
    [
        ({"accuracy_low": 0.45}, "cannot be told from its baseline"),
        ({"accuracy": None}, "no utility"),
        ({"found_top1_works": 0}, "no attack works"),
    ],
)
def test_nothing_is_ranked_without_a_utility_or_an_attack_that_tells(changes, reason):
    compared = Compared([row("none", 1.0, **changes), row("other", 0.5, **changes)])
    assert not compared.table["unbeaten"].any() and reason in " ".join(
        comparison_page(compared, "c", [], []).lead
    )


@given(st.lists(st.tuples(st.integers(0, 30), st.integers(0, 30)), min_size=2, max_size=30))
def test_no_marker_hides_another_and_one_with_room_stays(points):
    points = np.array(points, float)
    places = spread_out(points, 8, np.array([[0, 0], [40, 40]]))
    assert (
        pdist(places).min() >= 8 and ((places - points) * [1, -1] > -1e-9).all()
    )  # never to the better side
    for point, place in zip(points, places, strict=True):
        assert (point == place).all() or (np.linalg.norm(points - point, axis=1) < 8).sum() > 1


def test_layers_defences_and_seeds_from_python(tmp_path):
    defences = {"int8": "int8", "=50% $mine": drown}
    found = bodhi_exp.compare_defences(
        Classifier(), IMAGES, defences, ["stem", "block"], 2, attacks="reidentify", size=32
    )
    table = found.table
    assert table[["layer", "defence"]].values.tolist() == [
        [layer, defence] for layer in ("stem", "block") for defence in ("none", *defences)
    ]
    alone = [measure(drown, layer="block", seed=seed).metrics for seed in (0, 1)]
    for name in ("bytes", "agreement", "reidentify_top1"):
        assert found.by_seed[name][[8, 11]].tolist() == [one[name] for one in alone]
        assert table[name][5] == pytest.approx(np.mean([one[name] for one in alone]))

    (axis,) = (figure := found.plot()).axes
    markers = axis.transData.transform([text.get_position() for text in axis.texts])
    assert len(markers) == 6 and pdist(markers).min() >= DIAMETER * figure.dpi / 72
    found.save(tmp_path)
    assert pd.read_csv(tmp_path / "comparison.csv")["reidentify_top1"].tolist() == pytest.approx(
        table["reidentify_top1"]
    )
    latex = (tmp_path / "comparison.tex").read_text()
    assert latex.count(r"=50\% \$mine") == 2 and latex.count("{[}") >= 12
    loaded = bodhi_exp.load_results(tmp_path)
    assert loaded["reidentify_top1"].tolist() == found.by_seed["reidentify_top1"].tolist()


@pytest.mark.parametrize(
    ("options", "said"),
    [
        ({"defences": {"none": "int4"}}, "another name"),
        ({"defences": [drown]}, "a dict such as"),
        ({"defences": ["int4", "int5"]}, "int5"),
        ({"layers": ["stem", "tail"]}, "layer=tail is not known"),
        ({"layers": ["stem"], "layer": "stem"}, "not both"),
        ({"seeds": 0}, "seeds=0"),
    ],
)
def test_a_mistake_is_refused_before_any_attack(options, said, monkeypatch):
    monkeypatch.setattr("bodhi_exp.tasks.comparison.Comparison", None)
    with pytest.raises(InputError, match=said):
        bodhi_exp.compare_defences(Classifier(), IMAGES, size=32, **options)


def test_the_same_from_the_command_line_in_one_line(bodhi, tmp_path, photos):  # noqa: F811
    file = export(tmp_path / "camera.onnx")
    job = [
        "task=frontier",
        "backbone=onnx",
        f"backbone.path={file}",
        "dataset=folder",
        f"dataset.root={photos}",
    ]
    result = bodhi(
        *job,
        "compare=[int4,noise]",
        "task.defences.noise.noise=[2]",
        "layers=[stem,block]",
        "seeds=2",
        "against=[reidentify]",
    )
    assert result.metrics["settings"] == 6 and "not used" not in result.output
    assert re.search(r"stem, int4 .* 512 ", result.output)  # its row, with its bytes
    rows = bodhi_exp.load_results(result.folder)
    assert (
        len(rows) == 12 and set(rows["defence"]) == {"none", "int4", "noise"} and set(rows["seed"]) == {0, 1}
    )
    own = rows.query("defence == 'int4' and layer == 'stem' and seed == 1").iloc[0]
    assert own["agreement"] == measure("int4").agreement and own["bytes"] == 64 * (6 + 2)
    assert "choose from int8" in bodhi(*job, "compare=[int5]").output


@pytest.mark.parametrize("launcher", ["joblib", "submitit_local"])
def test_the_rows_are_a_launchers_jobs_and_come_out_the_same(bodhi, tmp_path, photos, monkeypatch, launcher):  # noqa: F811
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", sys.path[:])
    monkeypatch.setenv("PYTHONPATH", os.environ.get("PYTHONPATH", ""))
    (parts := tmp_path / "parts").mkdir()
    (parts / f"{launcher}_parts.py").write_text(
        "import os, pathlib\n"
        "def rounded(x):\n"
        "    pathlib.Path(__file__).with_name(f'{os.getpid()}.pid').touch()\n"
        "    return x.round()\n"
    )
    mechanism = f"{{_target_:{launcher}_parts.rounded,_partial_:true}}"
    job = [
        "--config-dir", parts, "task=frontier", "backbone=onnx", f"backbone.path={export(tmp_path / 'camera.onnx')}",
        "dataset=folder", f"dataset.root={photos}", "layer=stem", "against=[reidentify]", "task.timed_questions=0",
        f"+task.defences.mine={{_target_:bodhi_exp.attacks.defences.Defence,mechanism:{mechanism}}}", "compare=[mine]",
    ]  # fmt: skip
    options = [f"hydra/launcher={launcher}"]
    if launcher == "joblib":
        options.append("hydra.launcher.n_jobs=2")
    command = start(*job, *options, f"workdir='{bodhi.workdir}'", "hydra.run.dir=launched", fork_workers=True)
    status, errors = finish(command)
    assert status == 0 and "not used" not in errors, errors
    workers = {file.stem for file in parts.glob("*.pid")}
    assert workers and str(command.pid) not in workers
    assert not list(bodhi.workdir.glob("launched/*")) and not (bodhi.workdir / "sweeps").exists()
    shutil.rmtree(bodhi.workdir / "cache")
    found, serial = map(bodhi_exp.load_results, (tmp_path / "launched", bodhi(*job).folder))
    shown = ["defence", "agreement", "bytes", *(name for name in serial if name.startswith("reidentify_"))]
    pd.testing.assert_frame_equal(found[shown], serial[shown])


def test_a_sweep_of_attacks_gets_the_same_table_and_plot(bodhi, tmp_path, photos):  # noqa: F811
    file = export(tmp_path / "camera.onnx")
    job = [
        "-m",
        "task=attack",
        "backbone=onnx",
        f"backbone.path={file}",
        "dataset=folder",
        f"dataset.root={photos}",
    ]
    folder = bodhi(*job, "attack.layer=stem", "codec=none,int4", "seed=0,1").folder
    table = pd.read_csv(folder / "comparison.csv")
    assert table["defence"].tolist() == ["codec=none", "codec=int4"] and table["seeds"].tolist() == [2, 2]
    assert table["agreement"].tolist() == [1, pytest.approx(measure("int4").agreement)]
    assert (folder / "comparison.png").is_file() and "Agreement" in (folder / "comparison.tex").read_text()
    other_pictures = bodhi(*job, "attack.layer=stem", "dataset.limit=6,8").folder
    assert not (other_pictures / "comparison.csv").exists()
