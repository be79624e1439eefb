"""A sweep's report, and its tables for a paper."""

import os
from dataclasses import replace
from pathlib import Path

import pandas as pd

from bodhi_exp.reporting.comparison.page import comparison_blocks
from bodhi_exp.reporting.page import Block, LinkList, Page, Table, Text
from bodhi_exp.reporting.sweeps.as_comparison import as_comparison
from bodhi_exp.reporting.sweeps.charts import sweep_charts
from bodhi_exp.reporting.sweeps.grid import constants, is_constant, moved
from bodhi_exp.reporting.sweeps.lead import lead
from bodhi_exp.reporting.sweeps.meanings import SETTINGS, meaning
from bodhi_exp.reporting.sweeps.results import CellResult, Sweep
from bodhi_exp.reporting.tables import to_latex, to_markdown
from bodhi_exp.reporting.words import capital, quantity, setting_in_words

_PAIRED = "Each change from the first setting, with all else equal: its mean and 95% t-interval, paired by repetition."


def reason_of(cell: CellResult) -> str:
    """Say why a cell was flagged: its verdict, and its first finding."""
    more = f" ({len(cell.findings) - 1} more in its report.)" if len(cell.findings) > 1 else ""
    return f"{cell.verdict.replace('_', '-') or 'violation'}. {''.join(cell.findings[:1])}{more}".strip()


def report_of(cell: CellResult) -> Path | None:
    """Return a cell's report, if it is still there and this user may read it."""
    if cell.folder and os.access(cell.folder / "report.html", os.R_OK):
        return cell.folder / "report.html"
    return None


def setting_meanings(sweep: Sweep) -> list[str]:
    """Return a line on each swept setting of an audit whose name does not explain it."""
    known = [key for key in sweep.factors if key in SETTINGS and sweep.has("scale_declared")]
    return [f"{capital(setting_in_words(key))} {SETTINGS[key]}" for key in known]


def figure_meanings(sweep: Sweep) -> pd.DataFrame:
    """Return a row for each main metric that is ours: what it is, its good direction and its value when all is well."""
    rows = []
    for metric in sweep.shown:
        if explained := meaning(metric):
            rows.append([capital(quantity(metric).words), explained.text, explained.better, explained.well])
    return pd.DataFrame(rows, columns=["Figure", "What it is", "Better", "When all is well"])


def sweep_page(sweep: Sweep, folder: Path) -> Page:
    """Return the summary that is to lie in a folder. In its shared version a mark stands for each path or question."""
    marked = [replace(c, varied={k: sweep.shareable(k, v) for k, v in c.varied.items()}) for c in sweep.cells]
    private = any(ours.varied != theirs.varied for ours, theirs in zip(sweep.cells, marked, strict=True))
    results = sweep.by_row
    tables = {"summary": (results.readable(), len(results.factors), results.method)}
    if sweep.paired:
        tables["effects"] = results.effects(), 1, _PAIRED
    texts = dict[str, str]()
    for name, (frame, keys, caption) in tables.items():
        texts |= {f"{name}.md": to_markdown(frame), f"{name}.tex": to_latex(frame, keys, caption)}
    shared = _page(replace(sweep, cells=marked), folder) if private else None
    page = _page(sweep, folder)
    return replace(page, texts={**page.texts, **texts}, shared=shared)


def _results(sweep: Sweep) -> list[Table]:
    """Return the table of results. That of audits is too wide for the page, which shows it in two."""
    caption = f"{sweep.method} Any figure's bars are the same intervals. summary.csv has every metric."
    whole = Table("table", "Results", sweep.table(), caption, headers=list(sweep.readable()))
    changed = moved(sweep)
    others = [name for name in sweep.shown if name not in changed and not is_constant(sweep, name)]
    if not (sweep.is_plain_audit and changed and others):
        return [whole]
    first = sweep.readable(changed)
    second = sweep.readable(others).drop(columns=["Runs", "Verdict"], errors="ignore")
    return [
        replace(whole, heading=""),
        Table("changes", "What the settings change", first, caption, headers=list(first)),
        Table("checks", "The checks of the noise, and other figures", second, headers=list(second)),
    ]


def _page(sweep: Sweep, folder: Path) -> Page:
    blocks: list[Block] = []
    failed = [
        {**c.varied, "status": c.status, "cause": c.error} for c in sweep.cells if c.status != "FINISHED"
    ]
    if failed:
        blocks.append(Table("failures", "Cells that did not finish", pd.DataFrame(failed), private=True))
    if flagged := [cell for cell in sweep.cells if cell.flagged]:
        paths = (path and Path(os.path.relpath(path, folder)) for path in map(report_of, flagged))
        items = [(cell.name, path, reason_of(cell)) for cell, path in zip(flagged, paths, strict=True)]
        blocks.append(LinkList("Flagged cells", items))
    results, compared, texts = sweep.by_row, as_comparison(sweep), dict[str, str]()
    if compared:
        first_blocks, texts = comparison_blocks(compared, "comparison")
        blocks += first_blocks
    if results is sweep or sweep.chosen:  # a comparison's rows are no grid to draw lines through
        blocks += sweep_charts(results)
    if sweep.paired:
        blocks.append(Table("effects", "What each change does", results.effects(), _PAIRED))
    cells = pd.DataFrame(
        [{**c.metrics, **c.varied, "status": c.status, "verdict": c.verdict} for c in sweep.cells]
    )
    first = [*sweep.cells[0].varied, "status", "verdict"]
    is_repeat = compared and results is not sweep and not sweep.chosen
    blocks += [replace(table, heading="") if is_repeat else table for table in _results(results)]
    if same := constants(results):
        blocks.append(Text("The same in every setting", bullets=same))
    meanings = figure_meanings(results)
    if not meanings.empty:
        blocks.append(Table("meanings", "What these mean", meanings, " ".join(setting_meanings(results))))
    blocks += [
        Table("summary", "", results.statistics()),
        Table("cells", "", cells[[*first, *(name for name in cells if name not in first)]]),
    ]
    if flagged:
        return Page(sweep.title, lead(sweep), blocks, "bad", texts)
    return Page(sweep.title, lead(sweep), blocks, "unsure" if sweep.unfinished else "neutral", texts)
