"""A sweep's results, averaged over its repetitions."""

import math
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from statistics import fmean

import pandas as pd

from bodhi_exp.core.intervals import t_interval
from bodhi_exp.reporting.figures import Drawing
from bodhi_exp.reporting.folder import Row, whole_rows
from bodhi_exp.reporting.spread import Metrics, Spread, bounds
from bodhi_exp.reporting.sweeps.meanings import is_companion
from bodhi_exp.reporting.tables import format_estimate
from bodhi_exp.reporting.words import attack_score, capital, listed, quantity, setting_in_words

Setting = tuple[str, ...]  # a value for each of a sweep's factors


@dataclass(frozen=True)
class CellResult:
    """The result of one run of a sweep.

    `findings` say why it was flagged, and `error` why it failed. `score` names its main metric, and `concepts` is
    that setting's value. A comparison has `rows`. Such a row, taken as a cell, has its verdict and conclusions
    in `texts`, by their metrics' names. An attack's cell has in `terms` its metrics that are words.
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
    concepts: str = ""
    rows: Sequence[Row] = ()
    texts: Mapping[str, str] = field(default_factory=dict)
    terms: Mapping[str, str] = field(default_factory=dict)

    def of_rows(self, settings: Sequence[str]) -> list["CellResult"]:
        """Return a cell for each of its rows, in which those of the rows' `settings` count as swept too."""
        cells = []
        for row in whole_rows(self.rows, self.varied, self.metrics):
            texts = {k: v for k, v in row.metrics.items() if isinstance(v, str)}
            cell = replace(
                self,
                varied={key: str(row.settings.get(key, "")) for key in (*self.varied, *settings)},
                metrics={k: float(v) for k, v in row.metrics.items() if isinstance(v, int | float)},
                texts={k: v for k, v in texts.items() if k == "verdict" or k.endswith("conclusion")},
                rows=(),
                score="",
            )
            cells.append(cell)
        return cells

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
        chosen: Whether the user or a preset chose the `metrics`. Otherwise they are the task's main ones.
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
    chosen: bool = True

    @cached_property
    def by_row(self) -> "Sweep":
        """The sweep with a cell for each row of its comparisons, or itself if its cells have no rows.

        A comparison's own figures are counts, or are those of its undefended row, so they are never tabulated.
        """
        rows = [row for cell in self.cells for row in cell.rows]
        if not rows:
            return self
        keys = dict.fromkeys(key for row in rows for key in row.settings)
        settings = [key for key in keys if len({row.settings.get(key, "") for row in rows}) > 1]
        cells = []
        for cell in self.cells:
            if cell.rows:
                cells += cell.of_rows(settings)
            elif cell.status == "FINISHED":  # another task's
                cells.append(replace(cell, varied=dict.fromkeys(settings, "") | dict(cell.varied)))
        if self.chosen:
            return replace(self, cells=cells)
        # The rows' main metrics are those that the run repeats.
        numbers: dict[str, float] = {}
        for row in rows:
            numbers |= {name: value for name, value in row.metrics.items() if isinstance(value, int | float)}
        names = [name for name in numbers if not is_companion(name)]
        main = list(filter(self.has, names)) or names
        baselines = [f"{name}_baseline" for name in main if f"{name}_baseline" in numbers]
        return replace(self, cells=cells, metrics=main + baselines)

    @property
    def is_plain_audit(self) -> bool:
        """Whether its cells are audits, and nobody chose which of their metrics to show."""
        return not self.chosen and self.has("scale_declared")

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
                if metric in cell.metrics:
                    own.append(cell.metrics[metric])
        return {key: {metric: fmean(values)} if values else {} for key, values in runs.items()}

    @cached_property
    def _known_spreads(self) -> dict[str, dict[Setting, Spread]]:
        return {}

    def spreads(self, metric: str) -> dict[Setting, Spread]:
        """Return a metric for each setting, with the interval that tables and figures show."""
        if metric in self._known_spreads:
            return self._known_spreads[metric]
        spreads = {}
        for key, cells in self.groups.items():
            spreads[key] = Spread.of(list(self._repetitions(cells, metric).values()), metric)
            if set(self.repeated) <= {"seed"}:
                spreads[key] = spreads[key].with_own_intervals([cell.metrics for cell in cells], metric)
        self._known_spreads[metric] = spreads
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

    @cached_property
    def texts(self) -> list[str]:
        """The names of the verdicts and conclusions that a comparison's rows have."""
        return list(dict.fromkeys(name for cell in self.cells for name in cell.texts))

    def _verdicts(self) -> dict[str, list[str]]:
        """Return each setting's verdicts and conclusions, by column."""
        groups = self.groups.values()
        columns = {
            "conclusion": [_tally(c.verdict for c in cells if "works" in c.metrics) for cells in groups],
            "verdict": [_tally(c.verdict for c in cells if "flagged" in c.metrics) for cells in groups],
        }
        for name in self.texts:
            columns[name] = [_tally(cell.texts.get(name, "") for cell in cells) for cells in groups]
        return {name: column for name, column in columns.items() if any(column)}

    def table(self, metrics: Sequence[str] | None = None) -> pd.DataFrame:
        """Return one row per setting, as text, under the keys. A figure that some runs lack says so.

        It has the given `metrics`, or else all that are `shown`. A setting is left blank under those of other `parts`.
        """
        metrics = self.shown if metrics is None else metrics
        measured = {key: part.shown for part in self.parts for key in part.groups}
        spreads, rows = {name: self.spreads(name) for name in metrics}, []
        for key, cells in self.groups.items():
            texts = [
                own[key].text(name) + _fewer(own[key].n, len(self._repetitions(cells, name)))
                if name in measured[key]
                else ""
                for name, own in spreads.items()
            ]
            rows.append([*key, sum(cell.status == "FINISHED" for cell in cells), *texts])
        names = [f"{name} (result)" if name in self.factors else name for name in metrics]
        table, verdicts = pd.DataFrame(rows, columns=[*self.factors, "runs", *names]), self._verdicts()
        # A low score is no sign of a good defence unless the attack concludes so.
        for name in metrics:
            score = attack_score(name)
            if score and (said := verdicts.pop(f"{name.removesuffix(score)}conclusion", None)):
                table[name] = [", ".join(filter(None, pair)) for pair in zip(table[name], said, strict=True)]
        return table.assign(**verdicts)

    def readable(self, metrics: Sequence[str] | None = None) -> pd.DataFrame:
        """Return `table` with its headers in words."""
        metrics = self.shown if metrics is None else metrics
        words = [*map(setting_in_words, self.factors), "runs", *(quantity(name).words for name in metrics)]
        table = self.table(metrics)
        words += [name.replace("_conclusion", ": conclusion") for name in table.columns[len(words) :]]
        return table.set_axis(list(map(capital, words)), axis=1)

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

    @property
    def progress(self) -> str:
        """A sentence on how many cells finished, and with which models and data."""
        finished = len(self.cells) - self.unfinished
        return f"{finished} of {len(self.cells)} cells finished, with {self.setup or 'no data'}."


def _tally(words: Iterable[str]) -> str:
    """Return what the runs of one setting concluded, with counts if they disagree."""
    counts = Counter(filter(None, words))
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
