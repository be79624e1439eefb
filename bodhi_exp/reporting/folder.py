"""A result's files: its metrics, both versions of its page, and its tables and charts."""

import math
from collections.abc import Mapping
from numbers import Integral, Real
from pathlib import Path
from typing import Any

from bodhi_exp.core.errors import require
from bodhi_exp.core.files import write_text
from bodhi_exp.core.manifest import Format
from bodhi_exp.reporting.page import Chart, Page, Table, render_page
from bodhi_exp.reporting.tables import to_csv

RUN_FOLDER = Format("", version_key="format_version")

Metric = float | int | str | None


def plain_metrics(metrics: Mapping[str, Any]) -> dict[str, Metric]:
    """Return metrics as strict JSON holds them, with None where a figure is undefined."""

    def plain(value: Any) -> Metric:
        if isinstance(value, Integral):
            return int(value)
        if isinstance(value, Real):
            return float(value) if math.isfinite(value) else None
        return None if value is None else str(value)

    return {name: plain(value) for name, value in metrics.items()}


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


def write_result(folder: Path, metrics: Mapping[str, Any], page: Page) -> list[Path]:
    """Write a result, and return the files that are safe to share."""
    shareable = write_page(folder, page)
    RUN_FOLDER.write(folder / "metrics.json", plain_metrics(metrics))
    return [folder / "metrics.json", *shareable]


def save_result(folder: Path, metrics: Mapping[str, Any], page: Page) -> Path:
    """Write a result where it replaces no file, and return its report."""
    names = ["metrics.json", "report.html", "summary.html"]
    names += [
        f"{b.name}.{'csv' if isinstance(b, Table) else 'png'}"
        for b in page.blocks
        if isinstance(b, Table | Chart)
    ]
    taken = [name for name in names if (folder / name).exists()]
    require(
        (not taken, f"{folder} already holds {', '.join(taken)}: choose another folder, or remove those.")
    )
    write_result(folder, metrics, page)
    return folder / "report.html"
