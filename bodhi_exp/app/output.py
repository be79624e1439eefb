"""What a run leaves in its folder, and what it prints."""

import json
import math
from collections.abc import Mapping
from numbers import Integral, Real
from pathlib import Path
from typing import Any

import yaml
from rich.console import Console
from rich.table import Table as TerminalTable

from bodhi_exp.core.files import write_text
from bodhi_exp.reporting.page import Chart, Page, Table, render_page
from bodhi_exp.reporting.tables import format_value, to_csv
from bodhi_exp.tasks.base import Metric, Outcome

FORMAT = 1
_STYLES = {"good": "bold green", "bad": "bold red", "unsure": "bold yellow", "neutral": "bold"}


def plain_metrics(metrics: Mapping[str, Any]) -> dict[str, Metric]:
    """Return metrics as strict JSON holds them, with None where a figure is undefined."""

    def plain(value: Any) -> Metric:
        if isinstance(value, Integral):
            return int(value)
        if isinstance(value, Real):
            return float(value) if math.isfinite(value) else None
        return None if value is None else str(value)

    return {name: plain(value) for name, value in metrics.items()}


def write_config(folder: Path, config: Mapping[str, Any]) -> Path:
    dumper = getattr(yaml, "CSafeDumper", yaml.SafeDumper)
    write_text(
        path := folder / "config.yaml",
        yaml.dump(dict(config), Dumper=dumper, sort_keys=False, allow_unicode=True),
    )
    return path


def write_page(folder: Path, page: Page) -> list[Path]:
    """Write both versions of a page, and its tables and charts. Return the files that are safe to share."""
    write_text(folder / "report.html", render_page(page, private=True))
    write_text(folder / "summary.html", render_page(page, private=False))
    shareable = [folder / "summary.html"]
    for block in page.blocks:
        if isinstance(block, Table):
            write_text(path := folder / f"{block.name}.csv", to_csv(block.frame))
        elif isinstance(block, Chart):
            (path := folder / f"{block.name}.png").write_bytes(block.png)
        else:
            continue
        shareable += [] if block.private else [path]
    return shareable


def write_outcome(folder: Path, outcome: Outcome) -> list[Path]:
    metrics = {**plain_metrics(outcome.metrics), "format_version": FORMAT}
    write_text(folder / "metrics.json", json.dumps(metrics, indent=2, allow_nan=False) + "\n")
    return [folder / "metrics.json", *write_page(folder, outcome.page)]


def terminal() -> Console:
    return Console(markup=False, highlight=False, emoji=False)


def show_outcome(folder: Path, outcome: Outcome) -> None:
    out, metrics = terminal(), plain_metrics(outcome.metrics)
    out.print(outcome.page.title, style=_STYLES[outcome.page.tone])
    for sentence in outcome.page.lead:
        out.print(sentence)
    if headline := [name for name in outcome.headline if name in metrics]:
        table = TerminalTable(show_header=False)
        for name in headline:
            table.add_row(name, format_value(metrics[name]))
        out.print(table)
    out.print(f"Report: {folder / 'report.html'}", soft_wrap=True)
