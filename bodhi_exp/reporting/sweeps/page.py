"""A sweep's report, and its tables for a paper."""

import os
from dataclasses import replace
from pathlib import Path

import pandas as pd

from bodhi_exp.reporting.page import Block, Links, Page, Table, Text
from bodhi_exp.reporting.sweeps.charts import sweep_charts
from bodhi_exp.reporting.sweeps.grid import constants
from bodhi_exp.reporting.sweeps.results import CellResult, Sweep
from bodhi_exp.reporting.tables import to_latex, to_markdown

_PAIRED = "Each change from the first setting, with all else equal: its mean and 95% t-interval, paired by repetition."


def reason_of(cell: CellResult) -> str:
    """Say why a cell was flagged: its verdict, and its first finding."""
    more = f" ({len(cell.findings) - 1} more in its report.)" if len(cell.findings) > 1 else ""
    return f"{cell.verdict.replace('_', '-') or 'violation'}. {''.join(cell.findings[:1])}{more}".strip()


def report_of(cell: CellResult) -> Path | None:
    """Return a cell's report, if it is still there and this user may read it."""
    return path if cell.folder and os.access(path := cell.folder / "report.html", os.R_OK) else None


def sweep_page(sweep: Sweep, folder: Path) -> Page:
    """Return the summary that is to lie in a folder. In its shared version a mark stands for each path or question."""
    marked = [replace(c, varied={k: sweep.shareable(k, v) for k, v in c.varied.items()}) for c in sweep.cells]
    private = any(ours.varied != theirs.varied for ours, theirs in zip(sweep.cells, marked, strict=True))
    tables = {"summary": (sweep.readable(), len(sweep.factors), sweep.method)}
    if sweep.paired:
        tables["effects"] = sweep.effects(), 1, _PAIRED
    texts = dict[str, str]()
    for name, (frame, keys, caption) in tables.items():
        texts |= {f"{name}.md": to_markdown(frame), f"{name}.tex": to_latex(frame, keys, caption)}
    shared = _page(replace(sweep, cells=marked), folder) if private else None
    return replace(_page(sweep, folder), texts=texts, shared=shared)


def _page(sweep: Sweep, folder: Path) -> Page:
    blocks: list[Block] = []
    if failed := [
        {**c.varied, "status": c.status, "cause": c.error} for c in sweep.cells if c.status != "FINISHED"
    ]:
        blocks.append(Table("failures", "Cells that did not finish", pd.DataFrame(failed), private=True))
    if flagged := [cell for cell in sweep.cells if cell.flagged]:
        paths = (path and Path(os.path.relpath(path, folder)) for path in map(report_of, flagged))
        items = [(cell.name, path, reason_of(cell)) for cell, path in zip(flagged, paths, strict=True)]
        blocks.append(Links("Flagged cells", items))
    if same := constants(sweep):
        blocks.append(Text("The same in every setting", bullets=same))
    blocks += sweep_charts(sweep)
    if sweep.paired:
        blocks.append(Table("effects", "What each change does", sweep.effects(), _PAIRED))
    cells = pd.DataFrame(
        [{**c.metrics, **c.varied, "status": c.status, "verdict": c.verdict} for c in sweep.cells]
    )
    first = [*sweep.cells[0].varied, "status", "verdict"]
    caption = f"{sweep.method} The figures' bars are the same intervals. summary.csv has every metric."
    blocks += [
        Table("table", "Results", sweep.table(), caption, headers=list(sweep.readable())),
        Table("summary", "", sweep.statistics()),
        Table("cells", "", cells[[*first, *(name for name in cells if name not in first)]]),
    ]
    return Page(sweep.title, sweep.lead(), blocks, "unsure" if sweep.unfinished else "neutral")
