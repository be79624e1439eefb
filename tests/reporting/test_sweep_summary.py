"""A sweep's statistics, tables and figures, from made-up cells."""

import re
import shutil
import subprocess
from dataclasses import replace
from itertools import pairwise, product

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from bodhi_exp.reporting.figures import COLUMN, panels
from bodhi_exp.reporting.folder import page_files, write_files
from bodhi_exp.reporting.spread import Spread
from bodhi_exp.reporting.sweeps.charts import _along, sweep_charts
from bodhi_exp.reporting.sweeps.grid import constants
from bodhi_exp.reporting.sweeps.meanings import meaning
from bodhi_exp.reporting.sweeps.page import sweep_page
from bodhi_exp.reporting.sweeps.results import CellResult, Sweep
from bodhi_exp.reporting.tables import format_estimate, to_latex


def sweep_of(axes, metrics, **options):
    """`metrics` gives a cell's figures from its settings."""
    settings = [dict(zip(axes, values, strict=True)) for values in product(*axes.values())]
    cells = [CellResult({k: str(v) for k, v in s.items()}, "FINISHED", metrics(**s)) for s in settings]
    return Sweep("Title", "", "", cells, list(cells[0].metrics), options.pop("x", None), ["seed"], **options)


def words_in(chart):
    return re.findall("<!-- (.*?) -->", chart.drawing["svg"].decode())


@pytest.mark.parametrize("flags", [[0, 0, 1], [0] * 6, [1] * 5, [1]])
def test_a_rate_has_the_exact_binomial_interval(flags):
    spread = Spread.of([{"flagged": flag} for flag in flags], "flagged")
    assert (spread.ci_low, spread.ci_high) == pytest.approx(
        stats.binomtest(sum(flags), len(flags)).proportion_ci()
    )
    assert spread.text("flagged").startswith(f"{sum(flags)}/{len(flags)}")


@given(
    st.lists(st.floats(0, 1), min_size=2, max_size=6), st.sampled_from(["recall", "bas_p_value", "auc_low"])
)
def test_no_interval_of_a_share_leaves_its_range(values, name):
    spread = Spread.of([{name: value} for value in values], name)
    assert not spread.ci_low < 0 and not spread.ci_high > 1 and "[-" not in spread.text(name)


def test_an_unknown_metric_has_students_interval_and_equal_runs_have_none():
    values = [0.1, 0.2, 0.9]
    spread = Spread.of([{"mine": value} for value in values], "mine")
    assert (spread.ci_low, spread.ci_high) == pytest.approx(
        stats.ttest_1samp(values, 0).confidence_interval()
    )
    assert Spread.of([{"accuracy": 0.0}] * 6, "accuracy").text("accuracy") == "0"


def test_seeds_on_the_same_images_do_not_narrow_a_runs_own_interval():
    figures = lambda seed: {"accuracy": 0.7 + seed / 1000, "accuracy_low": 0.6, "accuracy_high": 0.8}  # noqa: E731
    assert sweep_of({"seed": range(3)}, figures).table().accuracy[0] == "0.70 [0.60, 0.80]"


@pytest.mark.parametrize(
    ("figures", "text"),
    [
        ((0.52345, 0.4801, 0.5668), "0.52 [0.48, 0.57]"),
        ((1.00512, 1.00391, 1.00633), "1.0051 [1.0039, 1.0063]"),
        ((988.5, 412, 1565), "1,000 [400, 1,600]"),
        ((1.861e7, 1.4e7, 2.32e7), "1.9e7 [1.4e7, 2.3e7]"),
        ((-0.0001, -0.05, 0.05), "0.00 [-0.05, 0.05]"),
        ((0.123456, np.nan, np.nan), "0.123"),
        ((np.nan, np.nan, np.nan), "n/a"),
    ],
)
def test_digits_match_the_uncertainty(figures, text):
    assert format_estimate(*figures) == text


AXES = {"epsilon": [0.1, 0.01], "tau": [0.8, 0.9, 0.95], "K": [2, 4, 8], "seed": [0, 1]}


def grid_metrics(epsilon, tau, K, seed):
    return {
        "bas": K * tau / epsilon + seed,
        "recall": 1 - tau,
        "empa_shortfall": tau / 50 + (K == 8) / 100,
        "flagged": 0,
    }


@pytest.mark.usefixtures("real_figures")
def test_constants_idle_settings_and_identical_curves_are_stated_and_three_settings_are_facets():
    sweep = sweep_of(AXES, grid_metrics, x="tau")
    bas, recall, shortfall = sweep_charts(sweep)
    assert constants(sweep) == ["Audits flagged: 0/2 [0.00, 0.84]"]
    assert recall.caption.endswith("sensitive. It does not change with budget ε and components K.")
    assert {"K = 2 and 4", "K = 8", "Threshold τ"} <= set(words_in(shortfall))
    assert {"ε = 0.1", "ε = 0.01", "K = 2", "K = 4", "BAS"} <= set(words_in(bas)) and bas.name == "summary"
    for chart in (bas, recall, shortfall):
        width = re.search(rb"/MediaBox \[ 0 0 ([\d.]+)", chart.drawing["pdf"])[1]
        assert float(width) == pytest.approx(72 * COLUMN) and b"/Type3" not in chart.drawing["pdf"]


@pytest.mark.usefixtures("real_figures")
def test_a_search_is_a_scatter_and_users_text_is_no_mathematics():
    rng = np.random.default_rng(0)
    cells = [
        CellResult({"tau": str(rng.random()), "a$b": f"${n}^$"}, "FINISHED", {"x$": n}) for n in range(12)
    ]
    (chart,) = sweep_charts(Sweep("", "", "", cells, ["x$"], None, ["seed"]))
    assert "Each point is one setting" in chart.caption and "X$" in words_in(chart)


def test_effects_are_paired_by_repetition():
    noise = np.random.default_rng(0).normal(size=(2, 5))

    def figures(grouping, K, seed):
        return {"mine": 100 * seed + noise[int(grouping == "tda"), seed]}

    table = sweep_of({"grouping": ["bua", "tda"], "K": [2, 4], "seed": range(5)}, figures).effects()
    expected = format_estimate(
        (noise[1] - noise[0]).mean(), *stats.ttest_rel(*noise[::-1]).confidence_interval()
    )
    assert table.to_numpy().tolist() == [
        ["Components K: 4 in place of 2", "none"],
        ["Grouping: tda in place of bua", expected],
    ]


def test_the_tables_have_headers_in_words_and_booktabs_rules(tmp_path):
    sweep = sweep_of(AXES, lambda **s: {"bas_p_value": s["seed"] / 2})
    write_files(tmp_path, page_files(sweep_page(sweep, tmp_path)))
    text = (tmp_path / "summary.tex").read_text()
    assert (
        "p-value of BAS" in text and r"$\varepsilon$" in text and r"\_" not in text and r"\hline" not in text
    )
    assert [text.count(rule) for rule in (r"\toprule", r"\midrule", r"\bottomrule")] == [1, 1, 1]


@pytest.mark.skipif(not shutil.which("pdflatex"), reason="needs pdflatex")
def test_a_wide_table_of_awkward_text_compiles_and_fits_a_page(tmp_path):
    names = [f"mine_{number}" for number in range(9)]
    axes = {"concepts": ["[a & b,50%]", "*$é_#"], "epsilon": [1e-5], "seed": [0, 1]}
    sweep = sweep_of(axes, lambda seed, **_: {name: -(seed + 2) * 10.0**n for n, name in enumerate(names)})
    table = to_latex(sweep.readable(), 2) + to_latex(pd.DataFrame({"[": ["~^\\{"]}))
    preamble = r"\documentclass{article}\usepackage{booktabs}\setlength\textwidth{7in}\begin{document}\small\noindent"
    (tmp_path / "a.tex").write_text(preamble + "\n" + table.replace("% Needs", "\n%") + r"\end{document}")
    done = subprocess.run(
        ["pdflatex", "-halt-on-error", "a.tex"], cwd=tmp_path, capture_output=True, text=True
    )
    assert done.returncode == 0 and "Overfull" not in done.stdout, done.stdout
    assert table.count(r"\toprule") > 2


def test_seeds_on_the_same_folds_do_not_narrow_an_interval():
    values = np.random.default_rng(0).uniform(0.3, 0.7, (2, 10))

    def swept(seeds):
        axes = {"K": [0, 1], "fold": range(10), "seed": range(seeds)}
        sweep = sweep_of(axes, lambda K, fold, seed: {"recall": values[K, fold], "flagged": 0}, paired=True)
        return replace(sweep, over=["fold", "seed"])

    once, often = swept(1), swept(5)
    spread = often.spreads("recall")["0",]
    assert (spread.ci_low, spread.ci_high) == pytest.approx(
        stats.ttest_1samp(values[0], 0).confidence_interval()
    )
    assert often.table().recall.equals(once.table().recall) and often.effects().equals(once.effects())
    assert often.table().flagged[0].startswith("0/50")


def test_effects_count_events_and_say_when_pairs_are_missing():
    def metrics(K, seed):
        return {"flagged": K == 4} | ({"recall": K / 8} if K == 2 or not seed else {})

    effects = sweep_of({"K": [2, 4], "seed": range(3)}, metrics, paired=True).effects()
    assert effects.iloc[0].tolist()[1:] == ["3 more, 0 fewer, of 3", "0.25 (n=1)"]


def test_the_csv_file_has_the_intervals_of_the_table():
    own = {"utility_low": 0.3, "utility_high": 0.7}
    sweep = sweep_of({"K": [2], "seed": range(3)}, lambda K, seed: {"utility": 0.5 + seed / 1000, **own})
    row = sweep.statistics().set_index("metric").loc["utility"]
    assert (row.ci_low, row.ci_high) == pytest.approx((0.3, 0.7))


def test_the_measured_scale_keeps_its_interval_unless_that_is_unreliable():
    own = {"scale_ratio": 1.0045, "scale_low": 1.0039, "scale_high": 1.0052}
    sweep = sweep_of({"K": [1, 0]}, lambda K: own | {"interval_reliable": K})
    assert sweep.table().scale_ratio.tolist() == ["1.0045 [1.0039, 1.0052]", "1.00"]


def test_a_caption_does_not_call_a_setting_idle_that_was_never_compared():
    axes = {"epsilon": [0.1, 100], "tau": [0.5, 0.9]}
    sweep = sweep_of(axes, lambda epsilon, tau: {"recall": tau} if epsilon < 1 else {})
    (chart,) = sweep_charts(sweep)
    assert chart.caption == f"{meaning('recall').text} It has a value only at ε = 0.1."


@pytest.mark.parametrize(
    ("levels", "scale"),
    [("0.1 0.5 0.8 0.9", "linear"), ("0.01 0.3 1 3 10 100", "log"), ("2 4 8", "log"), ("0.1 1", "linear")],
)
def test_a_swept_setting_gets_the_scale_on_which_its_labels_do_not_overlap(levels, scale):
    figure, (axis,) = panels()
    _along(axis, levels.split(), 40)
    figure.draw_without_rendering()
    boxes = [label.get_window_extent() for label in axis.get_xticklabels()]
    assert axis.get_xscale() == scale
    assert not any(left.overlaps(right) for left, right in pairwise(boxes))


def test_no_file_that_names_a_swept_path_is_called_safe_to_share(tmp_path):
    axes = {"dataset.root": ["patients/ada", "patients/bob"]}
    sweep = sweep_of(axes, lambda **_: {"recall": 0.5}, shareable=lambda _, value: f"#{ord(value[-1])}")
    files = page_files(sweep_page(sweep, tmp_path))
    written = {file.name: file.shareable for file in files}
    naming = {file.name for file in files if b"patients" in file.content}
    assert {"summary.md", "summary.csv", "cells.csv"} <= naming
    assert written["summary.html"] and not any(written[name] for name in naming)


def test_a_table_of_attacks_gives_each_settings_conclusions():
    sweep = sweep_of({"scale": [1, 9], "seed": range(3)}, lambda **_: {"top1": 0.1, "works": 0})
    said = ["leaks"] * 3 + ["not detected", "no conclusion", "not detected"]
    cells = [replace(cell, verdict=word) for cell, word in zip(sweep.cells, said, strict=True)]
    assert replace(sweep, cells=cells).readable()["Conclusion"].tolist() == [
        "leaks",
        "no conclusion (1), not detected (2)",
    ]
    audits = sweep_of({"scale": [1, 9]}, lambda **_: {"flagged": 0})
    assert (
        "conclusion"
        not in replace(audits, cells=[replace(c, verdict="consistent") for c in audits.cells]).table()
    )
