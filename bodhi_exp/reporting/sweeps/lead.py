"""A sweep's opening sentences: its verdicts, and then what its settings changed."""

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace

from bodhi_exp.attacks.scoring.scores import LEAKS, NO_CONCLUSION, NOT_DETECTED
from bodhi_exp.reporting.sweeps.grid import MetricGrid, ends, is_change, label_of, moved, movers
from bodhi_exp.reporting.sweeps.results import CellResult, Setting, Sweep
from bodhi_exp.reporting.words import capital, listed, quantity, setting_in_words

_EXPOSED = "annotated_clean_share"
_MOST_CHANGES = 4
_SWAMPED = 10  # times the features' spread
_ROUGH = 0.3  # the width of a share's interval
_FAULTS = {
    "under_noised": "was weaker than declared",
    "over_noised": "was stronger than declared",
    "mismatch": "was not of the declared kind",
    "inconclusive": "could not be confirmed, for too little evidence,",
}


def _among(count: int, whole: int, things: str = "run") -> str:
    """Return "all 8 runs", "3 of 8 runs" or "the only run"."""
    if count == whole == 1:
        return f"the only {things}"
    if count == whole:
        return f"both {things}s" if whole == 2 else f"all {whole} {things}s"
    return f"{count} of {whole} {things}s"


def _of_audits(cells: Sequence[CellResult]) -> list[str]:
    counts, whole = Counter(cell.verdict for cell in cells), len(cells)
    undeclared = sum(c.verdict == "consistent" and c.metrics.get("scale_declared") == 0 for c in cells)
    sentences = []
    if matched := counts["consistent"] - undeclared:
        sentences.append(f"The noise matched its declaration in {_among(matched, whole)}.")
    if undeclared:
        sentences.append(f"No noise was declared, and none was found, in {_among(undeclared, whole)}.")
    if faults := [f"{words} in {_among(counts[v], whole)}" for v, words in _FAULTS.items() if counts[v]]:
        sentences.append(f"{'It' if matched and not undeclared else 'The noise'} {listed(faults)}.")
    if any(cell.metrics["flagged"] for cell in cells):
        sentences.append(
            f"Correct noise would give at most {sum(cell.alpha for cell in cells):.3g} false alarms on average, "
            "and runs with the same seed tend to share them."
        )
    if counts["consistent"]:
        sentences.append("A match does not show that the features hide anything.")
    return sentences


def _of_black_boxes(cells: Sequence[CellResult]) -> list[str]:
    violated = sum(cell.verdict == "violated" for cell in cells)
    sentences = [f"The mechanism broke its budget in {_among(violated, len(cells))}."] if violated else []
    if rest := len(cells) - violated:
        sentences.append(f"No violation was found in {_among(rest, len(cells))}, which is no proof.")
    return sentences


def _of_attacks(conclusions: Sequence[str], things: str) -> list[str]:
    counts, whole = Counter(conclusions), len(conclusions)
    forms = {
        LEAKS: "A leak was found in {}.",
        NOT_DETECTED: "No leak was detected in {}, which is no proof of privacy.",
        NO_CONCLUSION: "There is no conclusion in {}: a low score there does not credit the defence.",
    }
    return [form.format(_among(counts[name], whole, things)) for name, form in forms.items() if counts[name]]


def verdicts(sweep: Sweep) -> list[str]:
    """Return what the finished runs concluded, with a paragraph for each kind of task that concludes anything."""
    tested = [cell for cell in sweep.cells if "flagged" in cell.metrics]
    black_boxes = [cell for cell in tested if cell.verdict in ("violated", "not_refuted")]
    of_rows = []
    for cell in sweep.by_row.cells:
        of_rows += [text for name, text in cell.texts.items() if name != "verdict"]
    paragraphs = [
        _of_audits([cell for cell in tested if cell.verdict in ("consistent", *_FAULTS)]),
        _of_black_boxes(black_boxes),
        _of_attacks([cell.verdict for cell in sweep.cells if "works" in cell.metrics], "run"),
        _of_attacks(of_rows, "attack"),
    ]
    return [" ".join(sentences) for sentences in paragraphs if sentences]


def _where(grid: MetricGrid, setting: Setting) -> str:
    named = movers(grid)
    return f"at {label_of(named, [tuple(setting[grid.factors.index(factor)] for factor in named)])}"


def _percent(share: float) -> str:
    return f"{float(f'{100 * share:.2g}'):g}%"


def _exposure(sweep: Sweep) -> str:
    """Say how much of what is sensitive gets no noise. It matters even where no setting changes it."""
    grid = MetricGrid.of(sweep, _EXPOSED)
    low, high = ends(grid)
    least, most = (_percent(grid.spreads[end].mean) for end in (low, high))
    concepts = {cell.concepts for cell in sweep.cells if _EXPOSED in cell.metrics}
    area = (
        "the area that people cover" if concepts <= {"[person]", "person"} else "the annotated sensitive area"
    )
    sentence = f"{least} of {area} is left without noise"
    if least != most:
        sentence += f" {_where(grid, low)}, and {most} {_where(grid, high)}"
    if any(spread.ci_high - spread.ci_low > _ROUGH for spread in grid.spreads.values()):
        return f"{sentence}. That is a rough figure: see its interval in the table."
    return f"{sentence}."


def _unconcluded(sweep: Sweep, metric: str, values: Mapping[str, str]) -> bool:
    """Tell whether a metric is an attack's score that earned no credit in some run with these settings."""
    return any(
        cell.verdict == NO_CONCLUSION and cell.score == metric and values.items() <= cell.varied.items()
        for cell in sweep.cells
    )


def _change(sweep: Sweep, metric: str) -> str:
    grid, places = MetricGrid.of(sweep, metric), []
    for end in ends(grid):
        doubted = _unconcluded(sweep, metric, dict(zip(grid.factors, end, strict=True)))
        note = " (no conclusion)" if doubted else ""
        spread = grid.spreads[end]
        if not is_change(spread.ci_low, spread.ci_high):  # so narrow an interval can be left to the table
            spread = replace(spread, ci_low=math.nan, ci_high=math.nan)
        places.append(f"{spread.text(metric)} {_where(grid, end)}{note}")
    sentence = f"{capital(quantity(metric).words)} goes from {places[0]} to {places[1]}."
    low, high = (grid.spreads[end] for end in ends(grid))
    # Either may have no interval.
    if low.ci_high >= high.ci_low or low.ci_high >= high.mean or low.mean >= high.ci_low:
        return f"{sentence} The intervals overlap, so that may be chance."
    return sentence


def _idle(sweep: Sweep, changed: Sequence[str]) -> list[str]:
    """Name each setting that has no part in the metrics that `changed`, and what it does change."""
    sentences = []
    for factor in sweep.factors:
        compared = [name for name in sweep.shown if len(MetricGrid.measured(sweep, name).levels(factor)) > 1]
        own = [name for name in compared if factor in MetricGrid.of(sweep, name).factors]
        subject = capital(setting_in_words(factor))
        if compared and not own:
            sentences.append(f"{subject} changes none of the main figures.")
        elif own and len(own) < len(compared) and not set(own) & set(changed):
            sentences.append(f"{subject} changes only {listed([quantity(name).words for name in own])}.")
    return sentences


def changes(sweep: Sweep) -> list[str]:
    """Return the lowest and the highest value of the main metrics that the settings move, and the idle settings."""
    changed = moved(sweep)
    sentences = [_exposure(sweep)] if _EXPOSED in sweep.shown else []
    sentences += [_change(sweep, name) for name in changed[:_MOST_CHANGES] if name != _EXPOSED]
    return sentences + (_idle(sweep, changed) if len(sweep.parts) == 1 else [])


def _caveats(sweep: Sweep) -> list[str]:
    audits, sentences = [cell for cell in sweep.cells if "flagged" in cell.metrics], []
    if swamped := sum(cell.metrics.get("noise_to_feature", 0) > _SWAMPED for cell in audits):
        sentences.append(
            f"In {_among(swamped, len(audits))} the noise is over {_SWAMPED} times the spread of the features that "
            "get it, so little of those is left for any use."
        )
    if audits and all(cell.metrics.get("self_test") for cell in audits):
        sentences.append("This is a self-test: bodhi-exp added the noise itself.")
    if absent := [name for name in (*sweep.metrics, *sweep.tradeoff) if not sweep.has(name)]:
        sentences.append(f"No cell has a value for {listed(list(dict.fromkeys(absent)))}.")
    return sentences


def lead(sweep: Sweep) -> list[str]:
    """Return the summary's opening paragraphs. That cells are missing is said before anything about the others."""
    sentences = [*verdicts(sweep), *filter(None, [sweep.note])]
    if sweep.by_row is sweep:  # a comparison's rows have no order, so their extremes say little
        sentences += changes(sweep)
    sentences += _caveats(sweep.by_row)
    return [sweep.progress, *sentences] if sweep.unfinished else [*sentences, sweep.progress]
