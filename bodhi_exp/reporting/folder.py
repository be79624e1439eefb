"""A result's files: its metrics, both versions of its page, and its tables and charts."""

import math
from collections.abc import Iterator, Mapping
from itertools import chain, count
from numbers import Integral, Real
from pathlib import Path
from typing import Any

from bodhi_exp.core.errors import require
from bodhi_exp.core.files import write_text
from bodhi_exp.core.manifest import Format
from bodhi_exp.core.progress import warn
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


def _files(page: Page) -> Iterator[tuple[str, str | bytes, bool]]:
    """Yield the name and the content of each table and chart, and whether it is safe to share."""
    for block in page.blocks:
        if isinstance(block, Table):
            yield f"{block.name}.csv", to_csv(block.frame), not block.private
        elif isinstance(block, Chart):
            yield from (
                (f"{block.name}.{suffix}", file, not block.private) for suffix, file in block.drawing.items()
            )
    yield from ((name, text, True) for name, text in page.texts.items())


def write_page(folder: Path, page: Page) -> dict[str, bool]:
    """Write both versions of a page, and its tables and charts. Return whether each file is safe to share.

    A table or a chart whose name is taken gets another.
    """
    write_text(folder / "report.html", render_page(page, private=True))
    write_text(folder / "summary.html", render_page(page.shared or page, private=False))
    written = {"report.html": False, "summary.html": True}
    for name, content, shareable in _files(page):
        others = (Path(name).with_stem(f"{Path(name).stem}-{number}").name for number in count(1))
        if (free := next(one for one in chain([name], others) if not (folder / one).exists())) != name:
            warn(f"{folder / name} is not this run's, and is left as it is. The run's own is {free}.")
        if isinstance(content, str):
            write_text(folder / free, content)
        else:
            (folder / free).write_bytes(content)
        # A page has a stand-in because its own tables and charts name a file or a question.
        written[free] = shareable and page.shared is None
    return written


def write_result(folder: Path, metrics: Mapping[str, Any], page: Page) -> dict[str, bool]:
    """Write a result. Return whether each file is safe to share."""
    written = write_page(folder, page)
    RUN_FOLDER.write(folder / "metrics.json", plain_metrics(metrics))
    return {"metrics.json": True, **written}


def save_result(folder: Path, metrics: Mapping[str, Any], page: Page) -> Path:
    """Write a result where it replaces no file, and return its report."""
    names = ["metrics.json", "report.html", "summary.html", *(name for name, *_ in _files(page))]
    taken = [name for name in names if (folder / name).exists()]
    require(
        (not taken, f"{folder} already holds {', '.join(taken)}: choose another folder, or remove those.")
    )
    write_result(folder, metrics, page)
    return folder / "report.html"
