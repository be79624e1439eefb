"""What every figure shares. Each is one column of a paper wide, and is made without pyplot, so with no display."""

import io
import math
import textwrap
from collections.abc import Callable, Mapping
from functools import wraps
from typing import Any, ParamSpec

import matplotlib
from matplotlib.figure import Figure

# Okabe and Ito's palette, which colour-blind readers can tell apart.
COLOURS = ["#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#000000", "#999999"]
MARKERS = "osD^vP*X"
COLUMN = 3.3  # inches

_STYLE: Any = {
    "font.size": 8, "axes.titlesize": 8, "xtick.labelsize": 7, "ytick.labelsize": 7, "legend.fontsize": 7,
    "figure.labelsize": 8, "figure.titlesize": 8, "legend.frameon": False, "legend.columnspacing": 1.0,
    "legend.handletextpad": 0.4, "lines.linewidth": 1.0, "lines.markersize": 3.5, "axes.linewidth": 0.6,
    "axes.spines.top": False, "axes.spines.right": False, "axes.formatter.useoffset": False,
    "axes.prop_cycle": f"cycler(color={COLOURS})", "text.usetex": False,
    "pdf.fonttype": 42,  # publishers refuse Type 3 fonts
    "svg.hashsalt": "bodhi-exp",  # with no dates either, the same figure gives the same bytes
}  # fmt: skip
_FORMATS: dict[str, dict[str, Any]] = {
    "png": {"dpi": 300, "pil_kwargs": {"compress_level": 3}},
    "pdf": {"metadata": {"CreationDate": None}},
    "svg": {"metadata": {"Date": None}},
}

Drawing = Mapping[str, bytes]  # a figure's files, by their suffix
Arguments = ParamSpec("Arguments")


def render(figure: Figure) -> Drawing:
    """Return a figure as PNG, PDF and SVG."""
    files = {}
    for suffix, settings in _FORMATS.items():
        buffer = io.BytesIO()
        figure.savefig(buffer, format=suffix, **settings)
        figure.set_layout_engine(None)  # solved once, for all three
        files[suffix] = buffer.getvalue()
    return files


class _ShownFigure(Figure):
    """A figure that a notebook shows, though pyplot was never imported."""

    def _repr_png_(self) -> bytes:
        buffer = io.BytesIO()
        self.savefig(buffer, format="png", dpi=150)
        return buffer.getvalue()


def styled(draw: Callable[Arguments, Figure]) -> Callable[Arguments, Figure]:
    """Have a function make its figure in our style."""

    @wraps(draw)
    def figure(*arguments: Arguments.args, **options: Arguments.kwargs) -> Figure:
        with matplotlib.rc_context(_STYLE):
            made = draw(*arguments, **options)
            for axis in made.axes:  # ticks are made as they are drawn, in the style of that moment
                axis.tick_params(labelsize=_STYLE["xtick.labelsize"])
            return made

    return figure


def drawn(draw: Callable[Arguments, Figure]) -> Callable[Arguments, Drawing]:
    """Have a function make its figure in our style, and return that rendered."""

    @wraps(draw)
    def files(*arguments: Arguments.args, **options: Arguments.kwargs) -> Drawing:
        with matplotlib.rc_context(_STYLE):
            return render(draw(*arguments, **options))

    return files


def panels(columns: int = 1, rows: int = 1, height: float = 2.1, **shared: Any) -> tuple[Figure, list[Any]]:
    """Return a figure and its axes, row by row. `height` is that of one row, in inches."""
    figure = _ShownFigure(figsize=(COLUMN, height * rows), layout="constrained")
    return figure, list(figure.subplots(rows, columns, squeeze=False, **shared).flat)


def series_style(index: int) -> dict[str, Any]:
    """Return a colour and a marker, so that lines can be told apart in grey too."""
    return {
        "color": COLOURS[index % len(COLOURS)],
        "marker": MARKERS[(index + index // len(COLOURS)) % len(MARKERS)],
    }


def legend_below(figure: Figure, handles: list[Any], labels: list[str]) -> None:
    """Add a legend in as many columns as fit, and make the figure taller by as much."""
    if labels:
        labels = [textwrap.fill(label, 52) for label in labels]
        columns = max(1, min(len(labels), 62 // (8 + max(map(len, labels)))))
        lines = math.ceil(len(labels) / columns) + sum(label.count("\n") for label in labels)
        figure.set_figheight(figure.get_figheight() + 0.15 * lines + 0.08)
        figure.legend(handles, labels, loc="outside lower center", ncols=columns)


def literal(text: object, width: int | None = None) -> str:
    """Return users' text in a form that Matplotlib does not read as mathematics, in lines of at most `width`."""
    return (textwrap.fill(str(text), width) if width else str(text)).replace("$", r"\$")
