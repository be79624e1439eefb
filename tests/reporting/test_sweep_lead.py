"""What a sweep says first, on its page and in the terminal, from made-up cells."""

import re
from dataclasses import replace

import pytest
import yaml

from bodhi_exp.app.sweeps.terminal import show_sweep
from bodhi_exp.reporting.folder import Row
from bodhi_exp.reporting.sweeps.charts import sweep_charts
from bodhi_exp.reporting.sweeps.grid import with_audits_order
from bodhi_exp.reporting.sweeps.lead import changes, lead, verdicts
from bodhi_exp.reporting.sweeps.meanings import meaning
from bodhi_exp.reporting.sweeps.page import figure_meanings, sweep_page
from bodhi_exp.tasks import audit, finetune, prune
from tests.docs.pages import ROOT
from tests.reporting.test_sweep_summary import sweep_of


def concluding(sweep, words):
    cells = [replace(cell, verdict=word, alpha=0.05) for cell, word in zip(sweep.cells, words, strict=True)]
    return replace(sweep, cells=cells)


def audit_figures(epsilon, tau, K):
    return {
        "scale_ratio": 1 + tau / 1000, "scale_low": 0.997, "scale_high": 1.004, "bas": 100 * K / epsilon,
        "bas_expected": 90 * K / epsilon, "noise_to_feature": 2 / epsilon + tau / 100,
        "annotated_clean_share": tau - 0.2, "flagged": 0, "scale_declared": 1 / epsilon,
    }  # fmt: skip


@pytest.fixture
def audits():
    sweep = sweep_of({"epsilon": [0.1, 0.01], "tau": [0.8, 0.9], "K": [2, 4]}, audit_figures, chosen=False)
    sweep = replace(sweep, cells=[replace(cell, concepts="[person]") for cell in sweep.cells])
    headline = ["scale_ratio", "bas", "noise_to_feature", "annotated_clean_share"]
    return with_audits_order(replace(concluding(sweep, ["consistent"] * 8), metrics=headline))


def test_audits_lead_with_their_verdicts_and_then_with_what_the_settings_move(audits):
    assert lead(audits)[:4] == [
        "The noise matched its declaration in all 8 runs. A match does not show that the features hide anything.",
        "60% of the area that people cover is left without noise at τ = 0.8, and 70% at τ = 0.9.",
        "Noise / spread of features goes from 20.0 at ε = 0.1 to 200 at ε = 0.01.",
        "Components K changes only BAS and BAS of correct noise.",
    ]
    assert audits.shown == ["annotated_clean_share", "noise_to_feature", "scale_ratio", "bas", "bas_expected"]
    assert [chart.heading for chart in sweep_charts(audits)] == [
        "Sensitive area without noise",
        "Noise / spread of features",
    ]
    chosen = with_audits_order(replace(audits, metrics=["bas", "scale_ratio"], chosen=True))
    assert [chart.heading for chart in sweep_charts(chosen)] == ["BAS", "Measured / declared scale"]


def test_the_terminal_has_all_that_the_page_has_at_80_columns(audits, tmp_path, capsys, monkeypatch):
    monkeypatch.setenv("COLUMNS", "80")
    show_sweep(tmp_path, audits)
    *lines, _ = capsys.readouterr().out.splitlines()
    assert max(map(len, lines)) <= 80
    text = " ".join(" ".join(lines).split())
    assert all(sentence in text for sentence in [*lead(audits), *figure_meanings(audits)["What it is"]])
    for row in audits.table().astype(str).to_numpy().tolist():
        printed = [re.split(r" *│ *", line)[1:-1] for line in lines]
        assert sorted(cell for cells in printed if cells[:3] == row[:3] for cell in cells[3:]) == sorted(
            row[3:]
        )


def test_no_run_is_said_to_match_that_did_not(audits):
    words = ["consistent"] * 4 + ["under_noised", "mismatch", "mismatch", "inconclusive"]
    cells = list(concluding(audits, words).cells)
    cells[0] = replace(cells[0], metrics={**cells[0].metrics, "scale_declared": 0})
    cells[1] = replace(cells[1], status="FAILED", metrics={}, verdict="")
    cells[4] = replace(cells[4], metrics={**cells[4].metrics, "flagged": 1})
    progress, said, *_ = lead(replace(audits, cells=cells))
    assert progress.startswith("7 of 8 cells finished")
    assert said.startswith(
        "The noise matched its declaration in 2 of 7 runs. No noise was declared, and none was found, in 1 of 7 "
        "runs. The noise was weaker than declared in 1 of 7 runs, was not of the declared kind in 2 of 7 runs and "
        "could not be confirmed, for too little evidence, in 1 of 7 runs. Correct noise would give at most 0.35 false"
    )


def test_a_low_score_with_no_conclusion_is_not_shown_as_a_gain():
    sweep = sweep_of({"scale": [1, 9]}, lambda scale: {"top1": 1 / (1 + scale), "works": scale == 1})
    sweep = replace(sweep, cells=[replace(cell, score="top1") for cell in sweep.cells], metrics=["top1"])
    sweep = concluding(sweep, ["leaks", "no conclusion"])
    assert verdicts(sweep)[0].startswith("A leak was found in 1 of 2 runs. There is no conclusion in 1 of 2")
    assert changes(sweep) == [
        "Attack's top-1 goes from 0.1 at noise scale = 9 (no conclusion) to 0.5 at noise scale = 1."
    ]


@pytest.mark.parametrize(("margin", "overlap"), [(0.1, False), (0.3, True)])
def test_a_change_within_the_intervals_is_called_possibly_chance(margin, overlap):
    def figures(scale):
        return {"top1": scale, "top1_low": scale - margin, "top1_high": scale + margin}

    (sentence,) = changes(sweep_of({"scale": [0.3, 0.7]}, figures))
    assert sentence.endswith("may be chance.") == overlap


def test_a_sweep_of_comparisons_tabulates_their_rows_over_the_seeds(tmp_path):
    def rows(seed):
        plain = {"accuracy": 0.9, "reidentify_top1": 1.0, "reidentify_conclusion": "leaks", "tokens": 64}
        noised = {
            "accuracy": 0.5 + seed / 10,
            "reidentify_top1": 0.1,
            "reidentify_conclusion": "no conclusion",
        }
        return [
            Row({"layer": "a", "defence": name}, own) for name, own in (("none", plain), ("noise", noised))
        ]

    run = {"settings": 2, "accuracy": 0.9, "reidentify_top1": 1.0}
    sweep = sweep_of({"seed": range(3)}, lambda seed: run, chosen=False)
    cells = [replace(cell, rows=rows(seed)) for seed, cell in enumerate(sweep.cells)]
    page = sweep_page(replace(sweep, cells=cells, metrics=["settings"]), tmp_path)
    header, _, *body = page.texts["summary.md"].replace("\\", "").splitlines()
    assert [header, *body] == [
        "| Defence | Runs | Accuracy | Reidentify: top-1 |",
        "| none | 3 | 0.9 | 1, leaks |",
        "| noise | 3 | 0.60 [0.35, 0.85] | 0.1, no conclusion |",  # t = 4.30, and a standard error of 0.058
    ]
    assert page.lead[0].startswith("A leak was found in 3 of 6 attacks.")


def test_every_main_metric_of_a_task_or_a_preset_is_explained():
    names = {*audit._HEADLINE, *prune._HEADLINE, *finetune._HEADLINE}
    for path in (ROOT / "experiments").glob("*.yaml"):
        names |= set(yaml.safe_load(path.read_text()).get("summary", {}).get("metrics", ()))
    plain = {"verdict", "images", "images_encoded", "questions"}
    assert {name for name in names if meaning(name) is None} == plain
