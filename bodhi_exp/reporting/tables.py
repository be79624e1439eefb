"""Tables as CSV, Markdown and LaTeX, in which users' text stays text."""

import math
import re
import textwrap
from collections.abc import Callable, Sequence
from numbers import Integral, Real

import pandas as pd

_LATEX = {
    "\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}", "<": r"\textless{}",
    ">": r"\textgreater{}", "|": r"\textbar{}", "±": r"$\pm$", "[": "{[}", "]": "{]}", "*": "{*}",
    "ε": r"$\varepsilon$", "τ": r"$\tau$", "μ": r"$\mu$", "δ": r"$\delta$",
    "≤": r"$\le$", "≥": r"$\ge$", '"': "''",
    **{mark: "\\" + mark for mark in "&%$#_{}"},
}  # fmt: skip
_NUMBER = re.compile(r"[+-]?\d+(\.\d*)?(e[+-]?\d+)?")
_MOST_DIGITS = 7
_PAGE_LETTERS = 92  # what fits across two columns of a paper, in small type


def format_value(value: object) -> str:
    """Return a value for a reader: numbers to four significant digits, and "n/a" where undefined."""
    if value is None or value is pd.NA or (isinstance(value, Real) and math.isnan(value)):
        return "n/a"
    if isinstance(value, bool) or not isinstance(value, Real):
        return str(value)
    if isinstance(value, Integral) or 1000 <= abs(float(value)) < 1e6:
        return f"{float(value):,.0f}"
    return f"{float(value):.4g}"


def round_to(uncertainty: float, *values: float) -> list[str]:
    """Return values to the first digit of their uncertainty, or to its second if it begins with 1 or 2."""
    place = math.floor(math.log10(uncertainty / 3))
    size = math.floor(math.log10(max(uncertainty, *map(abs, values))))
    place = max(place, size - _MOST_DIGITS + 1)
    if -5 < size < 6:
        return [f"{round(value, -place) + 0.0:,.{max(0, -place)}f}" for value in values]
    return [f"{round(value / 10**size, size - place) + 0.0:.{size - place}f}e{size}" for value in values]


def format_estimate(value: float, low: float, high: float) -> str:
    """Return a value and its interval, or the value alone if it has none."""
    if not low < high or not math.isfinite(value + low + high):
        rounded = value if abs(value) >= 1000 else float(f"{value:.3g}")
        exact = not math.isfinite(value) or math.isclose(rounded, value)
        return format_value(rounded) if exact else f"{value:#.3g}".rstrip(".")  # 0.9996 is "1.00", not "1"
    return "{} [{}, {}]".format(*round_to((high - low) / 2, value, low, high))


def format_fixed(value: float | None, low: float | None, high: float | None, form: str) -> str:
    """Return a value and any interval in one format, such as ".2f", or "n/a" if the value is undefined."""
    if pd.isna(value):
        return "n/a"
    return f"{value:{form}}" + ("" if pd.isna(low) else f" [{low:{form}}, {high:{form}}]")


def has_values(table: pd.DataFrame, column: str) -> bool:
    """Tell whether a table has a column, with a value in any row."""
    return column in table and bool(table[column].notna().any())


def _escape_formula(value: object) -> object:
    """Put an apostrophe before text that a spreadsheet would run as a formula."""
    if isinstance(value, str) and value.lstrip(" ").startswith(("=", "+", "-", "@", "\t", "\r")):
        return value if _NUMBER.fullmatch(value) else f"'{value}"
    return value


def to_csv(frame: pd.DataFrame) -> str:
    """Return a table as CSV, in which no text would run as a spreadsheet's formula."""
    safe = frame.rename(columns=_escape_formula)
    for column in safe.select_dtypes(exclude="number"):
        safe[column] = pd.Series(list(map(_escape_formula, safe[column])), index=safe.index, dtype=object)
    return str(safe.to_csv(index=False, lineterminator="\n"))


def _cells(frame: pd.DataFrame, escape: Callable[[str], str]) -> list[list[str]]:
    rows = [list(frame.columns), *frame.itertuples(index=False)]
    return [[escape(" ".join(format_value(value).split())) for value in row] for row in rows]


def markdown_text(text: str) -> str:
    """Escape the characters that Markdown would read as markup."""
    return re.sub(r"([\\`*\[\]<>|&$~]|(?<!\w)_|_(?!\w))", r"\\\1", text)


def to_markdown(frame: pd.DataFrame) -> str:
    """Return a table as Markdown, with its numbers rounded for a reader."""
    header, *rows = _cells(frame, markdown_text)
    return "".join(f"| {' | '.join(row)} |\n" for row in [header, ["---"] * len(header), *rows])


def _latex(text: str) -> str:
    escaped = "".join(_LATEX.get(mark, mark) for mark in " ".join(text.split()))
    if re.fullmatch(r"[-+\d.,e /±\[\]()n=]+", text):  # numbers alone
        escaped = re.sub(r"e\+?(-?)0*(\d+)", r"$\\times10^{\1\2}$", escaped)
        escaped = re.sub(r"(?<![\d{])-(?=\d)", "$-$", escaped)
    return escaped


def _tabular(columns: Sequence[tuple[list[str], list[str]]], keys: int) -> str:
    headers = [r"\\".join(map(_latex, lines)) for lines, _ in columns]
    headers = [
        rf"\begin{{tabular}}[b]{{@{{}}{'l' if index < keys else 'r'}@{{}}}}{text}\end{{tabular}}"
        if r"\\" in text
        else text
        for index, text in enumerate(headers)
    ]
    rows = zip(*(map(_latex, cells) for _, cells in columns), strict=True)
    header, *body = (" & ".join(row) + r" \\" for row in [headers, *rows])
    opening = rf"\begin{{tabular}}{{{'l' * keys}{'r' * (len(columns) - keys)}}}"
    return "\n".join([opening, r"\toprule", header, r"\midrule", *body, r"\bottomrule", r"\end{tabular}"])


def to_latex(frame: pd.DataFrame, keys: int | None = None, caption: str = "") -> str:
    """Return a booktabs table. If it is wider than a page it comes in parts, which repeat the first `keys` columns."""
    columns, widths = [], []
    for header, *cells in zip(*_cells(frame, str), strict=True):
        lines = textwrap.wrap(
            header, max([10, *map(len, cells)]), break_long_words=False, break_on_hyphens=False
        )
        columns.append((lines, cells))
        widths.append(2 + max(map(len, ["", *lines, *cells])))
    keys = len(columns) if keys is None else keys
    parts: list[list[int]] = [[]]
    for index in range(keys, len(columns)):
        if parts[-1] and sum(widths[i] for i in (*range(keys), *parts[-1], index)) > _PAGE_LETTERS:
            parts.append([])
        parts[-1].append(index)
    tables = [_tabular([columns[index] for index in (*range(keys), *part)], keys) for part in parts]
    notes = [r"% Needs \usepackage{booktabs}."]
    if caption:
        notes.append(f"% {' '.join(caption.split())}")  # a line break would end the comment
    return "\n".join([*notes, "\n\n\\medskip\n".join(tables), ""])
