"""A sweep's figures. A setting that changes nothing is not drawn, but stated in the caption."""

import re
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

import numpy as np
import pandas as pd
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import MaxNLocator
from matplotlib.transforms import ScaledTranslation

from bodhi_exp.reporting.figures import COLOURS, MARKERS, drawn, legend_below, literal, panels, series_style
from bodhi_exp.reporting.page import Chart
from bodhi_exp.reporting.spread import Spread
from bodhi_exp.reporting.sweeps.grid import MetricGrid, is_numeric, label_of, moved, shortened
from bodhi_exp.reporting.sweeps.meanings import meaning
from bodhi_exp.reporting.sweeps.results import Setting, Sweep
from bodhi_exp.reporting.words import capital, listed, quantity, setting_in_words

_MOST_LINES, _MOST_FACETS, _MOST_TICKS = 8, 9, 7
_REFERENCES = {"baseline": ":", "undefended": "--"}

Item = TypeVar("Item")


def _merged(
    lines: Mapping[Setting, Item], same: Callable[[Item, Item], bool]
) -> list[tuple[list[Setting], Item]]:
    merged: list[tuple[list[Setting], Item]] = []
    for key, line in lines.items():
        if twin := next((keys for keys, other in merged if same(line, other)), None):
            twin.append(key)
        else:
            merged.append(([key], line))
    return merged


def _evenness(spots: Any) -> float:
    """Return the smallest gap between places on an axis, over their mean gap."""
    gaps = np.diff(spots)
    return float(gaps.min() / gaps.mean()) if gaps.any() else 1.0


def _along(axis: Any, levels: Sequence[str], room: int) -> dict[str, float]:
    """Set up the horizontal axis, which has `room` for so many letters. Return each level's place."""
    numeric = is_numeric(levels)
    places = {level: float(level) if numeric else index for index, level in enumerate(levels)}
    spots = np.array([*places.values()], dtype=float)
    if numeric and spots[0] > 0 and spots[-1] >= 4 * spots[0] and _evenness(np.log(spots)) > _evenness(spots):
        axis.set_xscale("log")
        spots = np.log(spots)
    if not numeric or (len(levels) <= _MOST_TICKS and max(map(len, levels)) < 8):
        labels = [literal(shortened(level)) for level in levels]
        slant = {"rotation": 40, "ha": "right", "rotation_mode": "anchor"}
        crowded = len(levels) * max(map(len, labels)) > room * _evenness(spots)
        axis.set_xticks([*places.values()], labels, **slant if crowded else {})
        axis.tick_params(axis="x", which="minor", bottom=False, labelbottom=False)
    axis.margins(x=0.12 if numeric else 0.6 / len(levels))
    return places


def _error_bars(spreads: Sequence[Spread]) -> Any:
    below, above = [s.mean - s.ci_low for s in spreads], [s.ci_high - s.mean for s in spreads]
    return np.nan_to_num([below, above]).clip(0)


def _references(sweep: Sweep, metric: str) -> dict[str, float]:
    """Return the metric's baseline and its undefended value, as far as each is the same in every setting."""
    grids = {
        kind: MetricGrid.of(sweep, f"{metric}_{kind}")
        for kind in _REFERENCES
        if sweep.has(f"{metric}_{kind}")
    }
    return {kind: grid.spreads[()].mean for kind, grid in grids.items() if not grid.factors}


def _finish(figure: Figure, axes: Sequence[Any], metric: str, grid: MetricGrid) -> Figure:
    means = [spread.mean for spread in grid.spreads.values()]
    if min(means) > 0 and max(means) > 30 * min(means) and quantity(metric).high > 1:
        axes[0].set_yscale("log")
    label = literal(capital(quantity(metric).words), 30)
    axes[len(axes) // 2 if axes[0].get_gridspec().ncols == 1 else 0].set_ylabel(label)
    entries = {
        label: handle
        for axis in axes
        for handle, label in zip(*axis.get_legend_handles_labels(), strict=True)
    }
    legend_below(figure, list(entries.values()), list(entries))
    return figure


@drawn
def _lines(grid: MetricGrid, metric: str, order: Sequence[str], references: Mapping[str, float]) -> Figure:
    """Draw the first factor along the axis, a line for each value of the second, and a panel for the others'."""
    (x, *by), facets = order[:2], grid.split(order[2:])
    across = len(facets) <= 3 and len(grid.levels(x)) <= 4
    columns, rows = (len(facets), 1) if across else (1, len(facets))
    figure, axes = panels(columns, rows, 2.1 if rows == 1 else 1.25, sharex=True, sharey=True)
    lines = _merged({key: grid.split(by)[key] for key in grid.settings(by)}, MetricGrid.is_like)
    for axis, facet in zip(axes, grid.settings(order[2:]), strict=True):
        places = _along(axis, grid.levels(x), 38 if columns == 1 else 38 // columns - 2)
        for index, (keys, whole) in enumerate(lines):
            if line := whole.split(order[2:]).get(facet):
                levels = line.levels(x)
                spreads = [line.spreads[level,] for level in levels]
                # In inches, so that no bar hides another.
                shift = (index - (len(lines) - 1) / 2) * 0.04 / columns**0.5
                points = [places[level] for level in levels], [spread.mean for spread in spreads]
                axis.errorbar(
                    *points, _error_bars(spreads), linestyle="-" if is_numeric(levels) else "none", elinewidth=0.7,
                    label=literal(label_of(by, keys)) if by else None, **series_style(index),
                    transform=axis.transData + ScaledTranslation(shift, 0, figure.dpi_scale_trans),
                )  # fmt: skip
                ends = [end for spread in spreads for end in (spread.mean, spread.ci_low, spread.ci_high)]
                axis.update_datalim(np.column_stack([np.repeat(points[0], 3), ends]))
        for kind, value in references.items():
            axis.axhline(value, color="grey", linestyle=_REFERENCES[kind], linewidth=0.8, label=kind)
        axis.autoscale_view()
        axis.set_title(literal(label_of(order[2:], [facet]), 48 // columns) if facet else "")
    middle = axes[len(axes) // 2 if across else -1]
    middle.set_xlabel(literal(capital(setting_in_words(x)), 48), x=0.5 if columns % 2 else 0)
    return _finish(figure, axes, metric, grid)


@drawn
def _scatter(grid: MetricGrid, metric: str) -> Figure:
    """For a search, or a grid too large for lines: every setting, against each factor in turn."""
    figure, axes = panels(1, len(grid.factors), 1.5, sharey=True)
    for index, (axis, factor) in enumerate(zip(axes, grid.factors, strict=True)):
        places = _along(axis, grid.levels(factor), 38)
        across = [places[key[index]] for key in grid.spreads]
        axis.plot(across, [spread.mean for spread in grid.spreads.values()], "o", alpha=0.7)
        axis.set_xlabel(literal(capital(setting_in_words(factor)), 48))
    return _finish(figure, axes, metric, grid)


def _metric_chart(sweep: Sweep, metric: str, grid: MetricGrid, name: str) -> Chart:
    order = sorted(grid.factors, key=lambda factor: (factor != sweep.x, -len(grid.levels(factor))))
    lines, facets = len(grid.split(order[1:2])), len(grid.split(order[2:]))
    full = 2 * len(grid.spreads) > len(grid.levels(order[0])) * lines * facets
    if full and lines <= _MOST_LINES and facets <= _MOST_FACETS:
        drawing, caption = _lines(grid, metric, order, _references(sweep, metric)), ""
    else:
        drawing, caption = _scatter(grid, metric), "Each point is one setting, and is in every panel. "
    measured = MetricGrid.measured(sweep, metric)
    levels = {factor: measured.levels(factor) for factor in sweep.factors if factor not in grid.factors}
    if idle := [setting_in_words(factor) for factor, own in levels.items() if len(own) > 1]:
        caption += f"It does not change with {listed(idle)}. "
    if single := [label_of([factor], [(own[0],)]) for factor, own in levels.items() if len(own) == 1]:
        caption += f"It has a value only at {listed(single)}."
    if explained := meaning(metric):
        caption = f"{explained.text} {caption}"
    return Chart(name, capital(quantity(metric).words), drawing, caption.strip())


@drawn
def _tradeoff(sweep: Sweep) -> Figure:
    """A colour for each setting of the other factors, and a marker for each value of the sweep's `x`."""
    figure, (axis,) = panels(height=2.6)
    x = sweep.x if sweep.x in sweep.factors else sweep.factors[0]
    first, second = (MetricGrid(sweep.factors, sweep.spreads(metric)) for metric in sweep.tradeoff)
    others, levels = [name for name in sweep.factors if name != x], first.levels(x)
    for index, key in enumerate(first.settings(others)):
        own, colour = first.split(others)[key].levels(x), COLOURS[index % len(COLOURS)]
        across, up = ([grid.split(others)[key].spreads[level,] for level in own] for grid in (first, second))
        points = [spread.mean for spread in across], [spread.mean for spread in up]
        bars = _error_bars(up), _error_bars(across)
        axis.errorbar(*points, *bars, fmt="none", color=colour, alpha=0.15, elinewidth=0.6)
        axis.plot(*points, color=colour, label=literal(label_of(others, [key])) if others else None)
        for level, *point in zip(own, *points, strict=True):
            axis.plot(*point, color=colour, marker=MARKERS[levels.index(level) % len(MARKERS)])
    for metric, draw in zip(sweep.tradeoff, (axis.axvline, axis.axhline), strict=True):
        for kind, value in _references(sweep, metric).items():
            draw(value, color="grey", linestyle=_REFERENCES[kind], linewidth=0.8, label=kind)
    labels = [literal(capital(quantity(metric).words), 40) for metric in sweep.tradeoff]
    axis.set(xlabel=labels[0], ylabel=labels[1])
    entries = {label: handle for handle, label in zip(*axis.get_legend_handles_labels(), strict=True)}
    if len(levels) <= len(MARKERS):
        for level, marker in zip(levels, MARKERS, strict=False):
            label = literal(label_of([x], [(level,)]))
            entries[label] = Line2D([], [], color="black", marker=marker, linestyle="none")
    legend_below(figure, list(entries.values()), list(entries))
    return figure


@drawn
def _curves(sweep: Sweep, name: str) -> Figure:
    """Draw a series, averaged over repetitions, with a panel for each value of the sweep's `x`."""
    split = [sweep.x] if sweep.x and sweep.x in sweep.factors and len(sweep.factors) > 1 else []
    others, found = [key for key in sweep.factors if key not in split], defaultdict[Setting, Any](dict)
    for cells in sweep.groups.values():
        panel, line = (tuple(cells[0].varied[key] for key in keys) for keys in (split, others))
        found[panel][line] = pd.DataFrame([cell.curves.get(name, {}) for cell in cells]).mean().sort_index()
    figure, axes = panels(1, len(found), 2.1 if len(found) == 1 else 1.5, sharex=True)
    (step, _, metric), styles = name.partition("/"), dict[str, Any]()
    for axis, (panel, lines) in zip(axes, found.items(), strict=True):
        for keys, mean in _merged(lines, lambda a, b: a.index.equals(b.index) and np.allclose(a, b, 2e-5, 0)):
            label = literal(label_of(others, keys)) if others else ""
            style = styles.get(label, (series_style(len(styles)),))[0]
            styles[label] = style, *axis.plot(mean.index, mean.to_numpy(), markevery=0.1, **style)
        axis.set(ylabel=literal(capital(quantity(metric).words), 22), title=literal(label_of(split, [panel])))
        axis.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
    axes[-1].set_xlabel(literal(capital(step.replace("series", "step"))))
    if others and len(styles) <= 2 * _MOST_LINES:
        legend_below(figure, [handle for _, handle in styles.values()], list(styles))
    return figure


def _plotted(sweep: Sweep) -> list[str]:
    """Return the metrics to plot. With correct noise, a plot of an audit's checks would only magnify chance."""
    if not sweep.is_plain_audit:
        return sweep.shown
    wanted = moved(sweep)
    if any(cell.flagged for cell in sweep.cells):
        wanted.append("scale_ratio")
    return [metric for metric in sweep.shown if metric in wanted]


def sweep_charts(sweep: Sweep) -> list[Chart]:
    """Return a figure for each main metric that varies. The first is named `summary`."""
    charts = []
    if sweep.tradeoff and sweep.factors and all(map(sweep.has, sweep.tradeoff)):
        across, up = (quantity(metric).words for metric in sweep.tradeoff)
        charts.append(Chart("tradeoff", f"{capital(up)} against {across}", _tradeoff(sweep)))
    grids = [(metric, MetricGrid.of(sweep, metric)) for metric in _plotted(sweep)]
    varying = [(metric, grid) for metric, grid in grids if grid.factors]
    for index, (metric, grid) in enumerate(varying):
        name = f"summary_{re.sub(r'[^A-Za-z0-9]', '_', metric)}" if index else "summary"
        charts.append(_metric_chart(sweep, metric, grid, name))
    for index, name in enumerate(dict.fromkeys(name for cell in sweep.cells for name in cell.curves)):
        step, _, metric = name.partition("/")
        heading = f"{capital(quantity(metric).words)} by {step}"
        charts.append(Chart(f"curve{index}", heading, _curves(sweep, name)))
    for name, drawing in sweep.cells[0].pictures.items():
        charts.append(Chart(name, f"{name.capitalize()}, in the first cell", drawing))
    return charts
