"""The frontier's figures."""

import re
from collections.abc import Sequence

import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import LogFormatter, LogLocator

from bodhi_exp.reporting.figures import COLOURS, COLUMN, drawn, legend_below, literal, panels, series_style
from bodhi_exp.reporting.page import Chart
from bodhi_exp.reporting.tradeoffs import Leak, Usefulness, unbeaten

_BLUE, _BLACK, _GREY = COLOURS[0], COLOURS[6], COLOURS[7]
_MOST_IN_LEGEND = 8


def _set_x(axis: Axes, column: str, label: str) -> None:
    axis.set_xlabel(label)
    if column == "kB":
        axis.set_xscale("log")
        # Over a narrow range, Matplotlib's own labels run into each other.
        axis.xaxis.set(major_formatter="{x:g}", minor_locator=LogLocator(subs=(2, 5)))
        axis.xaxis.set_minor_formatter(LogFormatter(minor_thresholds=(2, 2)))


def _errors(rows: pd.DataFrame, column: str) -> list["pd.Series[float]"] | None:
    if f"{column}_low" not in rows:
        return None
    return [(rows[column] - rows[f"{column}_low"]).abs(), (rows[f"{column}_high"] - rows[column]).abs()]


def _names(table: pd.DataFrame) -> list[str]:
    pairs = zip(table["defence"], table["strength"], strict=True)
    return [
        literal(", ".join(filter(None, (str(name).replace("_", " "), strength)))) for name, strength in pairs
    ]


@drawn
def _overview(table: pd.DataFrame, leaks: Sequence[Leak], usefulness: Usefulness, jpeg_kb: float) -> Figure:
    """One line for each setting and one panel for each axis, which stays readable however many there are."""
    measures: list[tuple[str, str, float, Leak | None]] = [
        ("accuracy", usefulness.label, usefulness.baseline, None),
        *((leak.column, leak.label, leak.undefended.baseline, leak) for leak in leaks),
        ("kB", "Sent: kB", jpeg_kb, None),
    ]
    if table["client_seconds"].notna().any():
        measures.append(("client_seconds", "Client: seconds", 0, None))
    figure, axes = panels(len(measures), height=0.8 + 0.15 * len(table), sharey=True)
    names = _names(table)
    # Wider than a page if need be, so that the panels' labels stay apart.
    figure.set_figwidth(max(2.1 * COLUMN, 0.06 * max(map(len, names)) + 1.1 * len(measures)))
    for axis, (column, label, baseline, leak) in zip(axes, measures, strict=True):
        doubted = leak.doubted(table) if leak else pd.Series(False, table.index)
        for (best, unsure), rows in table.groupby([table["unbeaten"], doubted]):
            style = {"color": _BLUE if best else _GREY, "markerfacecolor": "white" if unsure else None}
            axis.errorbar(rows[column], rows.index, xerr=_errors(rows, column), fmt="o", **style)
        axis.axvline(baseline, color="grey", linestyle=":")
        _set_x(axis, column, literal(label, 18))
        axis.grid(axis="y", color="0.92", linewidth=0.5)
    axes[0].set_yticks(table.index, names)
    axes[0].set_ylim(len(table) - 0.5, -0.5)
    for name, best in zip(axes[0].get_yticklabels(), table["unbeaten"], strict=True):
        name.set_fontweight("bold" if best else "normal")
    return figure


@drawn
def _plot(table: pd.DataFrame, column: str, label: str, baseline: float, usefulness: Usefulness) -> Figure:
    figure, (axis,) = panels(height=2.5)
    table = table.dropna(subset=column)
    best = table[unbeaten(table["accuracy"], [table[column]])]
    crowded, named = table["defence"].nunique() > _MOST_IN_LEGEND, 0
    for index, (name, rows) in enumerate(table.groupby("defence", sort=False)):
        words, style = literal(str(name).replace("_", " ")), {"color": _BLACK, "marker": "o"}
        if index and crowded and name not in set(best["defence"]):
            words, style = "_", {"color": "0.75", "marker": "."}
        elif index:
            style, named = series_style(named + 1) | {"color": COLOURS[named % 6]}, named + 1
        errors = {"yerr": _errors(rows, "accuracy"), "xerr": _errors(rows, column)}
        axis.errorbar(rows[column], rows["accuracy"], **errors, fmt="none", color=style["color"], alpha=0.25)
        axis.plot(
            rows[column], rows["accuracy"], label=words, zorder=2 + (words != "_") + (not index), **style
        )
    axis.scatter(
        best[column], best["accuracy"], 60, "none", edgecolors=_BLACK, linewidths=0.5, label="unbeaten here"
    )
    axis.axhline(usefulness.baseline, color="grey", linestyle=":", label=usefulness.baseline_name)
    axis.axvline(
        baseline, color="grey", linestyle="--", label="the JPEG" if column == "kB" else "attack's baseline"
    )
    _set_x(axis, column, literal(label, 48))
    axis.set_ylabel(usefulness.label)
    legend_below(figure, *axis.get_legend_handles_labels())
    return figure


def charts(
    table: pd.DataFrame, leaks: Sequence[Leak], usefulness: Usefulness, jpeg_bytes: float
) -> list[Chart]:
    """Return all settings side by side, then accuracy against each leak and against bytes, the first as `frontier`."""
    table = table.assign(kB=table["bytes"] / 1000)
    overview = Chart(
        "frontier_settings",
        "Every setting, side by side",
        _overview(table, leaks, usefulness, jpeg_bytes / 1000),
        "Blue and bold: no other setting beats it. Hollow: the attack may miss a leak. Bars are 95% intervals. "
        f"The dotted lines are {usefulness.baseline_name}, each attack's baseline, and the JPEG.",
    )
    measures = [(leak.column, leak.label, leak.undefended.baseline) for leak in leaks]
    table = table.assign(**{leak.column: table[leak.column].mask(leak.doubted(table)) for leak in leaks})
    guide = (
        "Up and to the left is better. A line joins a defence's strengths. Among many defences, those that are "
        "beaten on these two axes are grey."
    )
    return [overview] + [
        Chart(
            f"frontier_{re.sub(r'[^A-Za-z0-9]', '_', column)}" if index else "frontier",
            label,
            _plot(table, column, label, baseline, usefulness),
            guide,
        )
        for index, (column, label, baseline) in enumerate([*measures, ("kB", "Sent: kB", jpeg_bytes / 1000)])
    ]
