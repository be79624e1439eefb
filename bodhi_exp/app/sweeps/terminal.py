"""A sweep's summary in the terminal. It says what the page says, and breaks no word or number to fit."""

from collections.abc import Sequence
from pathlib import Path

import pandas as pd
from rich.console import Console
from rich.table import Table

from bodhi_exp.app.output import terminal
from bodhi_exp.reporting.sweeps.grid import constants, is_constant, symbol_of
from bodhi_exp.reporting.sweeps.lead import lead
from bodhi_exp.reporting.sweeps.page import figure_meanings, reason_of, report_of, setting_meanings
from bodhi_exp.reporting.sweeps.results import Sweep
from bodhi_exp.reporting.words import capital

_MOST_ROWS, _MOST_FLAGS = 60, 12
_NARROWEST, _WIDEST = 10, 36  # letters of a long header, and of a value, before either is wrapped
_RULES = 3  # letters between two columns


def _width(header: str, values: Sequence[str]) -> int:
    longest = min(max(map(len, values)), _WIDEST)
    return max(longest, *map(len, header.split()), min(len(header), _NARROWEST) if len(header) > 20 else 0)


def _print_table(out: Console, frame: pd.DataFrame, keys: int) -> None:
    """Print a table in as many parts as the terminal's width needs. Each repeats the first `keys` columns."""
    rows = [list(map(str, row)) for row in frame.head(_MOST_ROWS).itertuples(index=False)]
    widths = [_width(header, values) for header, *values in zip(frame.columns, *rows, strict=True)]
    parts = [list(range(keys))]
    for column in range(keys, len(widths)):
        needed = 1 + sum(widths[index] + _RULES for index in (*parts[-1], column))
        if needed > out.width and len(parts[-1]) > keys:
            parts.append(list(range(keys)))
        parts[-1].append(column)
    for part in parts:
        table = Table()
        for index in part:
            table.add_column(frame.columns[index], max_width=widths[index], overflow="fold")
        for row in rows:
            table.add_row(*(row[index] for index in part))
        out.print(table)
    if len(frame) > len(rows):
        out.print(f"The report has {len(frame) - len(rows)} more rows.")


def _print_results(out: Console, sweep: Sweep) -> None:
    scores = {cell.score for cell in sweep.cells if "works" in cell.metrics}
    for part in sweep.parts:
        varying = [name for name in part.shown if name in scores or not is_constant(sweep, name)]
        table, keys = part.readable(varying), len(part.factors)
        symbols = [symbol_of(factor) for factor in part.factors]
        table.columns = [
            *(word if len(word) == 1 else capital(word) for word in symbols),
            *table.columns[keys:],
        ]
        # The verdicts, which come last, go beside the main figure.
        end = keys + 1 + len(varying)
        figures, verdicts = range(keys + 1, end), range(end, len(table.columns))
        _print_table(out, table.iloc[:, [*range(keys + 1), *figures[:1], *verdicts, *figures[1:]]], keys)
    out.print(sweep.method)
    if same := constants(sweep):
        out.print(f"The same in every setting. {'. '.join(same)}.")


def _print_meanings(out: Console, sweep: Sweep) -> None:
    lines = setting_meanings(sweep)
    for name, text, better, well in figure_meanings(sweep).itertuples(index=False):
        line = f"{name}: {text}"
        if better != "neither":
            line += f" Better: {better}."
        lines.append(f"{line} When all is well: {well}." if well else line)
    if lines:
        out.print("\nWhat these mean", style="bold")
        bullets = Table.grid(padding=(0, 1))
        for line in lines:
            bullets.add_row("-", line)
        out.print(bullets)


def show_sweep(folder: Path, sweep: Sweep) -> None:
    """Print a sweep's findings, its tables and what they mean, its flagged cells and the path of its report."""
    out = terminal()
    out.print(sweep.title, style="bold")
    for paragraph in lead(sweep):
        out.print(paragraph)
    _print_results(out, sweep.by_row)
    _print_meanings(out, sweep.by_row)
    flagged = [cell for cell in sweep.cells if cell.flagged]
    for cell in flagged[:_MOST_FLAGS]:
        out.print(f"Flagged, {cell.name}: {reason_of(cell)}")
        if report := report_of(cell):
            out.print(f"  {report}", soft_wrap=True)
    if (more := len(flagged) - _MOST_FLAGS) > 0:
        out.print(f"The report lists {more} more flagged cells.")
    out.print(f"Summary: {folder / 'report.html'}", soft_wrap=True)
