"""A sweep's results, averaged over its repetitions."""

import math
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd

from bodhi_exp.core.intervals import t_interval
from bodhi_exp.reporting.figures import COLOURS, literal, panels, to_png
from bodhi_exp.reporting.page import Block, Chart, Page, Table
from bodhi_exp.reporting.tables import format_value, to_latex, to_markdown

_MAX_PANELS = 9
_MARKERS = "os^Dv"


@dataclass(frozen=True)
class CellResult:
    varied: Mapping[str, str]
    status: str
    metrics: Mapping[str, float] = field(default_factory=dict)
    verdict: str = ""
    violation: bool = False
    alpha: float = math.nan
    curves: Mapping[str, Mapping[int, float]] = field(default_factory=dict)
    error: str = ""
    setup: Mapping[str, str] = field(default_factory=dict)
    pictures: Mapping[str, bytes] = field(default_factory=dict)


@dataclass(frozen=True)
class Spread:
    """One metric over the repetitions in which it is defined."""

    n: int
    mean: float
    std: float
    ci_low: float
    ci_high: float

    @classmethod
    def of(cls, cells: Sequence[CellResult], metric: str) -> "Spread":
        values = sorted(cell.metrics[metric] for cell in cells if metric in cell.metrics)
        std = float(np.std(values, ddof=1)) if len(values) > 1 else math.nan
        return cls(len(values), float(np.mean(values)) if values else math.nan, std, *t_interval(values))

    def text(self, *, interval: bool = False) -> str:
        if self.n < 2:
            return format_value(self.mean)
        deviation = f"{self.std:.2g}" if self.std < 100 else format_value(float(f"{self.std:.2g}"))
        bounds = (
            f" [{format_value(self.ci_low)}, {format_value(self.ci_high)}]" if interval and self.std else ""
        )
        return f"{format_value(self.mean)} ± {deviation}{bounds}"


@dataclass(frozen=True)
class Sweep:
    """
    Args:
        setup: The models and data that were really used.
        metrics: What to tabulate and plot. The CSV file has them all.
        over: The settings that are repetitions.
        shareable: From a setting's name and value to what a shared page may show of it.
    """

    title: str
    note: str
    setup: str
    cells: Sequence[CellResult]
    metrics: Sequence[str]
    x: str | None
    over: Sequence[str]
    shareable: Callable[[str, str], str] = lambda _, value: value

    @property
    def unfinished(self) -> int:
        return sum(cell.status != "FINISHED" for cell in self.cells)

    @property
    def violations(self) -> int:
        return sum(cell.violation for cell in self.cells)

    @property
    def factors(self) -> list[str]:
        return [key for key in self.cells[0].varied if key not in self.over]

    @property
    def shown(self) -> list[str]:
        return [name for name in self.metrics if any(name in cell.metrics for cell in self.cells)]

    @cached_property
    def groups(self) -> dict[tuple[str, ...], list[CellResult]]:
        groups = defaultdict(list)
        for cell in self.cells:
            groups[tuple(cell.varied[key] for key in self.factors)].append(cell)
        return dict(groups)

    def statistics(self) -> pd.DataFrame:
        """Return one row per setting and metric."""
        names = sorted({name for cell in self.cells for name in cell.metrics})
        rows = [
            [*key, name, *vars(Spread.of(cells, name)).values()]
            for key, cells in self.groups.items()
            for name in names
        ]
        return pd.DataFrame(rows, columns=[*self.factors, "metric", "n", "mean", "std", "ci_low", "ci_high"])

    def table(self, *, intervals: bool) -> pd.DataFrame:
        """Return one row per setting, as text. A figure from fewer runs than its row says so."""
        rows = []
        for key, cells in self.groups.items():
            runs = sum(cell.status == "FINISHED" for cell in cells)
            spreads = [Spread.of(cells, name) for name in self.shown]
            texts = [s.text(interval=intervals) + (f" (n={s.n})" if 0 < s.n < runs else "") for s in spreads]
            rows.append([*key, runs, *texts])
        names = [f"{name} (result)" if name in self.factors else name for name in self.shown]
        return pd.DataFrame(rows, columns=[*self.factors, "runs", *names])

    @cached_property
    def readable(self) -> pd.DataFrame:
        return self.table(intervals=True)

    def lead(self) -> list[str]:
        sentences = [
            f"{len(self.cells) - self.unfinished} of {len(self.cells)} cells finished, with {self.setup or 'no data'}."
        ]
        sentences += [self.note] if self.note else []
        if audits := [cell for cell in self.cells if "flagged" in cell.metrics]:
            sentences.append(
                f"{sum(cell.metrics['flagged'] for cell in audits):.0f} of {len(audits)} audits were flagged. If the "
                "noise is correct in all of them, expect at most "
                f"{sum(cell.alpha for cell in audits):.3g} false alarms "
                "on average. Cells with the same seed share their draws, so false alarms come in clusters."
            )
        return sentences


def _label(keys: Sequence[str], values: Sequence[str]) -> str:
    return literal(
        ", ".join(f"{key.rpartition('.')[2]}={value}" for key, value in zip(keys, values, strict=True))
    )


def _style(index: int) -> dict[str, Any]:
    return {"color": COLOURS[index % len(COLOURS)], "marker": _MARKERS[index // len(COLOURS) % len(_MARKERS)]}


def _legend(figure: Any, axis: Any, lines: int) -> None:
    if 1 < lines <= len(COLOURS) * len(_MARKERS):
        columns = min(lines, max(1, int(figure.get_figwidth() // 2.8)))
        figure.set_figheight(figure.get_figheight() + 0.22 * math.ceil(lines / columns))
        figure.legend(
            *axis.get_legend_handles_labels(),
            loc="outside lower center",
            ncols=columns,
            frameon=False,
            fontsize=9,
        )


def metric_chart(sweep: Sweep) -> bytes | None:
    """Draw each metric's mean and interval against one setting, with a line for each mix of the others."""
    names = sweep.shown[:_MAX_PANELS]
    if not sweep.factors or not names:
        return None
    x = sweep.factors.index(sweep.x) if sweep.x in sweep.factors else 0
    ticks = list(dict.fromkeys(key[x] for key in sweep.groups))
    numeric = bool(pd.to_numeric(pd.Series(ticks), errors="coerce").notna().all())
    ticks = sorted(ticks, key=float) if numeric else ticks
    lines: dict[tuple[str, ...], dict[str, list[CellResult]]] = defaultdict(dict)
    for key, cells in sweep.groups.items():
        lines[key[:x] + key[x + 1 :]][key[x]] = cells
    columns = min(len(names), 3)
    figure, axes = panels(columns, math.ceil(len(names) / columns), (3.5, 2.7) if columns > 1 else (6.5, 3.2))
    for name, axis in zip(names, axes, strict=False):
        means = []
        for index, (key, points) in enumerate(lines.items()):
            spreads = [Spread.of(points.get(tick, []), name) for tick in ticks]
            means += [spread.mean for spread in spreads]
            axis.errorbar(
                np.arange(len(ticks)) + 0.4 * ((index + 0.5) / len(lines) - 0.5),
                [spread.mean for spread in spreads],
                [max(spread.ci_high - spread.mean, 0) for spread in spreads],
                linestyle="-" if numeric else "none",
                linewidth=1,
                markersize=4,
                label=_label(sweep.factors[:x] + sweep.factors[x + 1 :], key),
                **_style(index),
            )
        axis.set_xticks(range(len(ticks)), map(literal, ticks), rotation=30 * (sum(map(len, ticks)) > 10 * 3))
        axis.set(xlabel=literal(sweep.factors[x]), title=literal(name))
        if np.nanmin(means) > 0 and np.nanmax(means) > 30 * np.nanmin(means):
            axis.set_yscale("log")
        else:
            axis.ticklabel_format(axis="y", useOffset=False)
    for axis in axes[len(names) :]:
        axis.remove()
    _legend(figure, axes[0], len(lines))
    return to_png(figure)


def curve_chart(sweep: Sweep, name: str) -> bytes:
    """Draw a series, averaged over repetitions, with a panel for each value of the sweep's `x`."""
    split = sweep.factors.index(sweep.x) if sweep.x in sweep.factors and len(sweep.factors) > 1 else None
    titles = list(dict.fromkeys("" if split is None else key[split] for key in sweep.groups))
    figure, axes = panels(len(titles), size=(min(6.5, 10.5 / len(titles)), 3))
    for key, cells in sweep.groups.items():
        axis = axes[0 if split is None else titles.index(key[split])]
        mean = pd.DataFrame([cell.curves.get(name, {}) for cell in cells]).mean().sort_index()
        others = [index for index in range(len(key)) if index != split]
        label = _label([sweep.factors[index] for index in others], [key[index] for index in others])
        axis.plot(
            mean.index, mean.to_numpy(), linewidth=1, markersize=3, label=label, **_style(len(axis.lines))
        )
        step, _, quantity = name.partition("/")
        axis.set(
            xlabel=literal(step),
            ylabel=literal(quantity),
            title="" if split is None else _label([str(sweep.x)], [key[split]]),
        )
    _legend(figure, axes[0], len(axes[0].lines))
    return to_png(figure)


def sweep_charts(sweep: Sweep) -> list[Chart]:
    charts = []
    if png := metric_chart(sweep):
        charts.append(
            Chart("summary", "Plots", png, "Means, with 95% t-intervals where there are repetitions.")
        )
    for index, name in enumerate(dict.fromkeys(name for cell in sweep.cells for name in cell.curves)):
        charts.append(
            Chart(
                f"curve{index}", " by ".join(reversed(name.split("/"))).capitalize(), curve_chart(sweep, name)
            )
        )
    for name, png in sweep.cells[0].pictures.items():
        charts.append(Chart(name, f"{name.capitalize()}, in the first cell", png))
    return charts


def sweep_page(sweep: Sweep) -> Page:
    """Return the summary. In its shared version a mark stands for each path or question that is swept over."""
    marked = [replace(c, varied={k: sweep.shareable(k, v) for k, v in c.varied.items()}) for c in sweep.cells]
    private = any(ours.varied != theirs.varied for ours, theirs in zip(sweep.cells, marked, strict=True))
    texts = {"summary.md": to_markdown(sweep.readable), "summary.tex": to_latex(sweep.readable)}
    return replace(_page(sweep), texts=texts, shared=_page(replace(sweep, cells=marked)) if private else None)


def _page(sweep: Sweep) -> Page:
    cells = pd.DataFrame(
        [{**c.metrics, **c.varied, "status": c.status, "verdict": c.verdict} for c in sweep.cells]
    )
    first = [*sweep.cells[0].varied, "status", "verdict"]
    caption = f"Mean ± standard deviation [95% t-interval] over {', '.join(sweep.over)}. summary.csv has every metric."
    blocks: list[Block] = [
        *sweep_charts(sweep),
        Table("table", "Results", sweep.readable, caption),
        Table("summary", "", sweep.statistics()),
        Table("cells", "", cells[[*first, *(name for name in cells if name not in first)]]),
    ]
    if failed := [
        {**c.varied, "status": c.status, "cause": c.error} for c in sweep.cells if c.status != "FINISHED"
    ]:
        blocks.insert(0, Table("failures", "Cells that did not finish", pd.DataFrame(failed), private=True))
    return Page(sweep.title, sweep.lead(), blocks, "unsure" if sweep.unfinished else "neutral")
