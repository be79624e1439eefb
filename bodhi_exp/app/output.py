"""What a run prints."""

from pathlib import Path

from rich.console import Console
from rich.table import Column
from rich.table import Table as TerminalTable

from bodhi_exp.reporting.folder import plain_metrics
from bodhi_exp.reporting.tables import format_value
from bodhi_exp.tasks.base import Outcome

_STYLES = {"good": "bold green", "bad": "bold red", "unsure": "bold yellow", "neutral": "bold"}


def terminal() -> Console:
    """Return a console on standard output that prints text as it is, with no markup."""
    return Console(markup=False, highlight=False, emoji=False)


def show_outcome(folder: Path | None, outcome: Outcome) -> None:
    """Print a run's title, its main sentences and figures, and the path of any report."""
    out, metrics = terminal(), plain_metrics(outcome.metrics)
    out.print(outcome.page.title, style=_STYLES[outcome.page.tone])
    for sentence in outcome.page.lead:
        out.print(sentence)
    if outcome.table is not None:
        table = TerminalTable(*(Column(name, overflow="fold") for name in outcome.table))
        for row in outcome.table.itertuples(index=False):
            table.add_row(*map(str, row))
        out.print(table)
    if headline := [name for name in outcome.headline if name in metrics]:
        table = TerminalTable(show_header=False)
        for name in headline:
            table.add_row(name, format_value(metrics[name]))
        out.print(table)
    if folder:
        out.print(f"Report: {folder / 'report.html'}", soft_wrap=True)
