"""What every figure shares. Figures are made without pyplot, so no display is needed."""

import io
from typing import Any

from matplotlib.figure import Figure

# Okabe and Ito's palette, which colour-blind readers can tell apart.
COLOURS = ["#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#000000", "#999999"]


def panels(
    columns: int = 1, rows: int = 1, size: tuple[float, float] = (4.6, 3.2)
) -> tuple[Figure, list[Any]]:
    """Return a figure and its axes, row by row. `size` is that of one panel, in inches."""
    figure = Figure(figsize=(size[0] * columns, size[1] * rows), layout="constrained")
    axes = list(figure.subplots(rows, columns, squeeze=False).flat)
    for axis in axes:
        axis.spines[["top", "right"]].set_visible(False)
        axis.set_prop_cycle(color=COLOURS)
    return figure, axes


def literal(text: object) -> str:
    """Return users' text in a form that Matplotlib does not read as mathematics."""
    return str(text).replace("$", r"\$")


def to_png(figure: Figure) -> bytes:
    buffer = io.BytesIO()
    figure.savefig(buffer, format="png", dpi=110, pil_kwargs={"compress_level": 3})
    return buffer.getvalue()
