"""A comparison's plot: utility against each attack's score. Every row has a number, and none hides another."""

import itertools
import math
from collections.abc import Iterator
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from numpy.typing import NDArray

from bodhi_exp.reporting.comparison.table import UNDEFENDED, UTILITIES, Compared, Leak
from bodhi_exp.reporting.figures import COLOURS, COLUMN, literal, panels, styled
from bodhi_exp.reporting.words import quantity

DIAMETER = 9.0  # of a numbered marker, in points
_GAP, _MOST_ACROSS, _PANEL = 1.3, 3, 2.6  # the first in diameters, and the last in inches
_USUAL_ROWS = 10
_PALETTE = COLOURS[:6]


def _around(point: NDArray[np.float64], step: float) -> Iterator[NDArray[np.float64]]:
    """Yield ever farther places to the right of a point and below it, so that no move flatters a defence."""
    for ring in itertools.count(1):
        for angle in np.linspace(0, -math.pi / 2, 2 * ring + 1):
            yield point + ring * step * np.array([math.cos(angle), math.sin(angle)])


def spread_out(points: NDArray[np.float64], gap: float, box: NDArray[np.float64]) -> NDArray[np.float64]:
    """Return a place for each of the points, shape (n, 2), so that all are `gap` apart. Those with room stay.

    Args:
        box: The lowest and the highest corner of where they should lie, shape (2, 2).
    """
    places = np.full_like(points, np.nan)
    for number, point in enumerate(points):
        if not (np.linalg.norm(places - point, axis=1) < gap).any():
            places[number] = point
    for number in np.flatnonzero(np.isnan(places[:, 0])).tolist():
        for place in _around(points[number], gap):
            is_inside = (box[0] <= place).all() and (place <= box[1]).all()
            is_full = np.linalg.norm(place - points[number]) > np.linalg.norm(box[1] - box[0])
            if (is_inside or is_full) and not (np.linalg.norm(places - place, axis=1) < gap).any():
                places[number] = place
                break
    return places


def _errors(rows: pd.DataFrame, column: str) -> list["pd.Series[float]"] | None:
    if f"{column}_low" not in rows:
        return None
    return [(rows[column] - rows[f"{column}_{end}"]).abs().fillna(0) for end in ("low", "high")]


def _colours(table: pd.DataFrame) -> list[str]:
    defences = [name for name in table["defence"].unique() if name != UNDEFENDED]
    by_name = dict(zip(defences, itertools.cycle(_PALETTE)))
    return [by_name.get(name, "black") for name in table["defence"]]


def _panel(axis: Axes, compared: Compared, leak: Leak, height: str) -> pd.DataFrame:
    """Draw the intervals and the baselines, and return the rows that get a marker."""
    table = compared.table.assign(colour=_colours(compared.table))
    rows = table.assign(doubted=compared.doubted(leak)).dropna(subset=[leak.column, height])
    bars: dict[str, Any] = {"xerr": _errors(rows, leak.column), "yerr": _errors(rows, height)}
    axis.errorbar(rows[leak.column], rows[height], **bars, fmt="none", ecolor="0.8", elinewidth=0.7)
    axis.update_datalim(rows[[leak.column, height]].to_numpy(float))
    axis.axvline(table[f"{leak.column}_baseline"].mean(), color="grey", linestyle=":")
    if height != "bytes":
        axis.axhline(table[f"{height}_baseline"].mean(), color="grey", linestyle=":")
    axis.set_xlabel(literal(leak.label, 36))
    axis.margins(0.08)
    left, right = axis.get_xlim()
    axis.set_xlim(left, right + 0.15 * (right - left))  # room for the markers that move
    most = min(right, quantity(leak.score).high + 1e-9)
    axis.set_xticks([tick for tick in axis.get_xticks() if left <= tick <= most])
    return rows


def _markers(axis: Axes, rows: pd.DataFrame, columns: list[str]) -> None:
    """Number the rows. A marker that would cover another moves aside, and a line leads to its true place."""
    axis.set(xlim=axis.get_xlim(), ylim=axis.get_ylim())
    true, gap = rows[columns].to_numpy(float), _GAP * DIAMETER * axis.figure.dpi / 72
    places = axis.transData.inverted().transform(
        spread_out(axis.transData.transform(true), gap, axis.bbox.get_points())
    )
    for row, start, (x, y) in zip(rows[["colour", "doubted"]].itertuples(), true, places, strict=True):
        ink, fill = (row.colour, "white") if row.doubted else ("white", row.colour)
        axis.plot(*np.column_stack([start, (x, y)]), color="0.2", linewidth=0.5, zorder=2)
        axis.scatter(x, y, DIAMETER**2, fill, edgecolors=row.colour, linewidths=0.6, zorder=3, clip_on=False)
        axis.text(x, y, str(row.Index + 1), color=ink, size=5.5, ha="center", va="center_baseline", zorder=4)


@styled
def comparison_figure(compared: Compared) -> Figure:
    """Return a panel for each attack that works. With no utility, the message's size takes its place."""
    leaks = compared.main_leaks or compared.leaks[:1]
    height, table = compared.utility or "bytes", compared.table
    across = min(len(leaks), _MOST_ACROSS)
    side = _PANEL * max(1, len(table) / _USUAL_ROWS) ** 0.5  # many markers would push each other far away
    figure, axes = panels(across, math.ceil(len(leaks) / across), height=side, sharey=True)
    width = max(COLUMN, side * across)
    labels = [literal(f"{number}  {name}", 48) for number, name in enumerate(compared.names(), start=1)]
    longest = max(len(line) for label in labels for line in label.splitlines())
    columns = max(1, min(len(labels), int(width / (0.45 + 0.058 * longest))))
    lines = math.ceil(len(labels) / columns) + sum(label.count("\n") for label in labels)
    figure.set_size_inches(width, figure.get_figheight() + 0.15 * lines + 0.1)
    handles = [Line2D([], [], color=colour, marker="o", linestyle="") for colour in _colours(table)]
    figure.legend(handles, labels, loc="outside lower center", ncols=columns)

    if height == "bytes":
        axes[0].set(yscale="log", ylim=(table["bytes"].min() / 2, table["bytes"].max() * 2))
    drawn = [_panel(axis, compared, leak, height) for axis, leak in zip(axes, leaks, strict=False)]
    for axis in axes[::across]:
        axis.set_ylabel(UTILITIES.get(height, "Bytes in a message"))
    for axis in axes[len(leaks) :]:
        axis.remove()
    figure.draw_without_rendering()
    figure.set_layout_engine("none")  # the markers are placed for this layout
    for axis, leak, rows in zip(axes, leaks, drawn, strict=False):
        _markers(axis, rows, [leak.column, height])
    return figure
