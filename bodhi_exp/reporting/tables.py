"""Tables as CSV, Markdown and LaTeX, in which users' text stays text."""

import math
import re
from collections.abc import Callable
from numbers import Integral, Real

import pandas as pd

_LATEX = {
    "\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}", "<": r"\textless{}",
    ">": r"\textgreater{}", "|": r"\textbar{}", "±": r"$\pm$", "[": "{[}", "]": "{]}", "*": "{*}",
    **{mark: "\\" + mark for mark in "&%$#_{}"},
}  # fmt: skip
_NUMBER = re.compile(r"[+-]?\d+(\.\d*)?(e[+-]?\d+)?")


def format_value(value: object) -> str:
    """Return a value for a reader: numbers to four significant digits, and "n/a" where undefined."""
    if value is None or value is pd.NA or (isinstance(value, Real) and math.isnan(value)):
        return "n/a"
    if isinstance(value, bool) or not isinstance(value, Real):
        return str(value)
    if isinstance(value, Integral) or 1000 <= abs(float(value)) < 1e6:
        return f"{float(value):,.0f}"
    return f"{float(value):.4g}"


def _inert(value: object) -> object:
    """Put an apostrophe before text that a spreadsheet would run as a formula."""
    if isinstance(value, str) and value.lstrip(" ").startswith(("=", "+", "-", "@", "\t", "\r")):
        return value if _NUMBER.fullmatch(value) else f"'{value}"
    return value


def to_csv(frame: pd.DataFrame) -> str:
    safe = frame.rename(columns=_inert)
    for column in safe.select_dtypes(exclude="number"):
        safe[column] = pd.Series([_inert(value) for value in safe[column]], index=safe.index, dtype=object)
    return str(safe.to_csv(index=False, lineterminator="\n"))


def _cells(frame: pd.DataFrame, escape: Callable[[str], str]) -> list[list[str]]:
    rows = [list(frame.columns), *frame.itertuples(index=False)]
    return [[escape(" ".join(format_value(value).split())) for value in row] for row in rows]


def to_markdown(frame: pd.DataFrame) -> str:
    header, *rows = _cells(frame, lambda text: re.sub(r"([\\`*\[\]<>|&$~]|(?<!\w)_|_(?!\w))", r"\\\1", text))
    return "".join(f"| {' | '.join(row)} |\n" for row in [header, ["---"] * len(header), *rows])


def to_latex(frame: pd.DataFrame) -> str:
    cells = _cells(frame, lambda text: "".join(_LATEX.get(mark, mark) for mark in text))
    header, *rows = (" & ".join(row) + r" \\" for row in cells)
    opening = rf"\begin{{tabular}}{{{'l' * frame.shape[1]}}}"
    return "\n".join([opening, r"\hline", header, r"\hline", *rows, r"\hline", r"\end{tabular}", ""])
