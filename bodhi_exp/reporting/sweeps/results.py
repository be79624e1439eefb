"""A sweep's results, averaged over its repetitions."""

import math
from collections import Counter, defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from statistics import fmean

import pandas as pd

from bodhi_exp.core.intervals import t_interval
from bodhi_exp.reporting.figures import Drawing
from bodhi_exp.reporting.sweeps.spread import Metrics, Spread, bounds
from bodhi_exp.reporting.tables import format_estimate
from bodhi_exp.reporting.words import capital, listed, quantity, setting_in_words

Setting = tuple[str, ...]  # a value for each of a sweep's factors


@dataclass(frozen=True)
class CellResult:
    """The result of one run of a sweep.

    `findings` say why it was flagged, and `error` why it failed. `score` names its main metric.
    """

    varied: Mapping[str, str]
    status: str
    metrics: Metrics = field(default_factory=dict)
    verdict: str = ""
    violation: bool = False
    alpha: float = math.nan
    curves: Mapping[str, Mapping[int, float]] = field(default_factory=dict)
    error: str = ""
    setup: Mapping[str, str] = field(default_factory=dict)
    pictures: Mapping[str, Drawing] = field(default_factory=dict)
    findings: Sequence[str] = ()
    folder: Path | None = None
    score: str = ""

    @property
    def name(self) -> str:
        """The cell's swept settings, such as "epsilon=0.1 seed=2"."""
        return " ".join(f"{key}={value}" for key, value in self.varied.items()) or "the only cell"

    @property
    def flagged(self) -> bool:
        """Whether the run reported a violation, or its audit flagged the noise."""
        return self.violation or bool(self.metrics.get("flagged"))


@dataclass(frozen=True)
class Sweep:
    """The results of a sweep's cells, and how to summarise them.

    Args:
        setup: The models and data that were really used.
        metrics: What to tabulate and plot. The CSV file has them all.
        over: The settings that are repetitions.
        tradeoff: Two metrics to plot against each other, if any.
        paired: Whether to give what each setting changes, paired by repetition.
        shareable: From a setting's name and value to what a shared page may show of it.
    """

    title: str
    note: str
    setup: str
    cells: Sequence[CellResult]
    metrics: Sequence[str]
    x: str | None
    over: Sequence[str]
    tradeoff: Sequence[str] = ()
    paired: bool = False
    shareable: Callable[[str, str], str] = lambda _, value: value

    @property
    def unfinished(self) -> int:
        """How many cells failed or have not ended."""
        return sum(cell.status != "FINISHED" for cell in self.cells)

    @cached_property
    def factors(self) -> list[str]:
        """The swept settings that are compared, and not averaged over."""
        return [key for key in self.cells[0].varied if key not in self.over]

    @cached_property
    def repeated(self) -> list[str]:
        """The swept settings that are averaged over, such as the seed."""
        return [key for key in self.cells[0].varied if key in self.over]

    @cached_property
    def shown(self) -> list[str]:
        """Those of `metrics` that some cell has."""
        return list(filter(self.has, self.metrics))

    def has(self, metric: str) -> bool:
        """Tell whether any cell has a value for a metric."""
        return any(metric in cell.metrics for cell in self.cells)

    @cached_property
    def groups(self) -> dict[Setting, list[CellResult]]:
        """The cells by their factors' values. Those of one group are repetitions of each other."""
        groups = defaultdict(list)
        for cell in self.cells:
            groups[tuple(cell.varied[key] for key in self.factors)].append(cell)
        return dict(groups)

    @cached_property
    def parts(self) -> list["Sweep"]:
        """The sweep, divided where its settings have different main metrics, as two attacks may.

        A setting that has no result goes with the first part.
        """
        first = next((cell.score for cell in self.cells if cell.score), "")
        parts: dict[str, list[CellResult]] = defaultdict(list)
        for cells in self.groups.values():
            parts[next((cell.score for cell in cells if cell.score), first)] += cells
        if len(parts) == 1:
            return [self]
        return [
            replace(self, cells=cells, metrics=sorted(self.metrics, key=lambda name: name != score))
            for score, cells in parts.items()
        ]

    def _repetitions(self, cells: Sequence[CellResult], metric: str) -> dict[Setting, Metrics]:
        """Seeds on one fold share its images, so they count once, by their mean. An event counts in every run."""
        folds = [key for key in self.repeated if key != "seed"]
        keys = folds if folds and not quantity(metric).event else self.repeated
        runs: dict[Setting, list[float]] = defaultdict(list)
        for cell in cells:
            if cell.status == "FINISHED":
                own = runs[tuple(cell.varied[key] for key in keys)]
                own += [cell.metrics[metric]] if metric in cell.metrics else []
        return {key: {metric: fmean(values)} if values else {} for key, values in runs.items()}

    def spreads(self, metric: str) -> dict[Setting, Spread]:
        """Return a metric for each setting, with the interval that tables and figures show."""
        spreads = {}
        for key, cells in self.groups.items():
            spreads[key] = Spread.of(list(self._repetitions(cells, metric).values()), metric)
            if set(self.repeated) <= {"seed"}:
                spreads[key] = spreads[key].with_own_intervals([cell.metrics for cell in cells], metric)
        return spreads

    def statistics(self) -> pd.DataFrame:
        """Return one row per setting and metric."""
        spreads = {
            name: self.spreads(name) for name in sorted({n for cell in self.cells for n in cell.metrics})
        }
        rows = [
            [*key, name, *vars(own[key]).values()] for key in self.groups for name, own in spreads.items()
        ]
        return pd.DataFrame(rows, columns=[*self.factors, "metric", "n", "mean", "std", "ci_low", "ci_high"])

    def table(self) -> pd.DataFrame:
        """Return one row per setting, as text, under the keys. A figure that some runs lack says so.

        A setting is left blank under the metrics of other `parts`.
        """
        measured = {key: part.shown for part in self.parts for key in part.groups}
        spreads, rows = {name: self.spreads(name) for name in self.shown}, []
        for key, cells in self.groups.items():
            texts = [
                own[key].text(name) + _fewer(own[key].n, len(self._repetitions(cells, name)))
                if name in measured[key]
                else ""
                for name, own in spreads.items()
            ]
            rows.append([*key, sum(cell.status == "FINISHED" for cell in cells), *texts])
        names = [f"{name} (result)" if name in self.factors else name for name in self.shown]
        table = pd.DataFrame(rows, columns=[*self.factors, "runs", *names])
        # A low score is no sign of a good defence unless the attack concludes so.
        conclusions = list(map(_conclusions, self.groups.values()))
        return table.assign(conclusion=conclusions) if any(conclusions) else table

    def readable(self) -> pd.DataFrame:
        """Return `table` with its headers in words."""
        words = [*map(setting_in_words, self.factors), "runs", *(quantity(name).words for name in self.shown)]
        table = self.table()
        return table.set_axis(list(map(capital, [*words, *table.columns[len(words) :]])), axis=1)

    def effects(self) -> pd.DataFrame:
        """Return by how much each setting that differs from the first in one factor changes each metric."""
        (first, before), *others = self.groups.items()
        rows = []
        for setting, cells in others:
            changed = [
                (k, old, new) for k, old, new in zip(self.factors, first, setting, strict=True) if old != new
            ]
            if len(changed) == 1:
                key, old, new = changed[0]
                texts = [
                    _difference(self._repetitions(before, name), self._repetitions(cells, name), name)
                    for name in self.shown
                ]
                rows.append([f"{capital(setting_in_words(key))}: {new} in place of {old}", *texts])
        return pd.DataFrame(rows, columns=["Change", *(capital(quantity(name).words) for name in self.shown)])

    @property
    def method(self) -> str:
        """Sentences for a caption, which say how the means and their intervals were computed."""
        over = listed([f"{setting_in_words(key)}s" for key in self.repeated])
        own = set(self.repeated) <= {"seed"} and any(self.has(bounds(name)[0]) for name in self.shown)
        if not over:
            return "Each setting ran once." + (" Brackets are each run's own 95% interval." if own else "")
        text = f"Means over {over}, with 95% t-intervals where the runs differ."
        if any(quantity(name).event for name in self.shown):
            text += " Counts of runs have exact binomial intervals."
        if own:
            text += " Where a run has its own interval, the wider one is given."
        if "seed" in self.repeated and len(self.repeated) > 1:
            text += " Seeds are averaged first."
        return text

    def lead(self) -> list[str]:
        """Return the summary's opening sentences: how many cells finished or were flagged, and caveats."""
        sentences = [
            f"{len(self.cells) - self.unfinished} of {len(self.cells)} cells finished, with {self.setup or 'no data'}."
        ]
        sentences += [self.note] if self.note else []
        if audits := [cell for cell in self.cells if "flagged" in cell.metrics]:
            sentences.append(
                f"{sum(cell.metrics['flagged'] for cell in audits):.0f} of {len(audits)} audits were flagged. If the "
                f"noise is correct in all of them, expect at most {sum(cell.alpha for cell in audits):.3g} false "
                "alarms on average. Cells with the same seed share their draws, so false alarms come in clusters."
            )
        ratios = [cell.metrics["noise_to_feature"] for cell in audits if "noise_to_feature" in cell.metrics]
        if swamped := [ratio for ratio in ratios if ratio > 10]:
            times = " to ".join(dict.fromkeys(f"{float(f'{end(swamped):.2g}'):,.0f}" for end in (min, max)))
            sentences.append(
                f"In {len(swamped)} of {len(audits)} audits the noise swamps the features that get it: it is {times} "
                "times their spread."
            )
        if absent := [name for name in (*self.metrics, *self.tradeoff) if not self.has(name)]:
            sentences.append(f"No cell has a value for {listed(list(dict.fromkeys(absent)))}.")
        return sentences


def _conclusions(cells: Sequence[CellResult]) -> str:
    """Return what the attacks of one setting concluded, with counts if they disagree."""
    counts = Counter(cell.verdict for cell in cells if "works" in cell.metrics)
    return ", ".join(
        f"{name} ({count})" if len(counts) > 1 else name for name, count in sorted(counts.items())
    )


def _fewer(count: int, whole: int) -> str:
    return f" (n={count})" if 0 < count < whole else ""


def _difference(before: Mapping[Setting, Metrics], after: Mapping[Setting, Metrics], metric: str) -> str:
    changes = [new[metric] - before[key][metric] for key, new in after.items() if new and before.get(key)]
    fewer = _fewer(len(changes), len(before.keys() | after.keys()))
    if not any(changes):
        return "none" + fewer if changes else "n/a"
    if quantity(metric).event:
        return f"{sum(c > 0 for c in changes)} more, {sum(c < 0 for c in changes)} fewer, of {len(changes)}"
    span = quantity(metric).high - quantity(metric).low
    low, high = t_interval(changes)
    return format_estimate(fmean(changes), max(low, -span), min(high, span)) + fewer
