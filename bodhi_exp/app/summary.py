"""Reading a sweep back from the store, and writing its summary. Also `task=report`."""

import json
import tempfile
from dataclasses import replace
from pathlib import Path
from typing import Any

from rich.table import Table as TerminalTable

from bodhi_exp.app.output import terminal
from bodhi_exp.app.schema import Summary
from bodhi_exp.app.store import Store, open_store
from bodhi_exp.core.errors import InputError, require
from bodhi_exp.core.files import write_text
from bodhi_exp.core.manifest import Format
from bodhi_exp.reporting.folder import write_page
from bodhi_exp.reporting.sweep import CellResult, Sweep, sweep_page
from bodhi_exp.reporting.tables import to_latex, to_markdown
from bodhi_exp.tasks.base import Context, Outcome

MANIFEST, SWEEP = "sweep.json", Format("", version_key="format_version")
_DEPENDS_ON_CACHE = ("images_encoded", "images_scored", "images_grouped")
_SETUP = ("backbone", "vlm", "dataset", "dataset.split", "dataset.limit")
_TERMINAL_ROWS = 30


def _artifact(store: Store, run: str, name: str) -> bytes:
    with tempfile.TemporaryDirectory() as folder:
        try:
            return Path(store.client.download_artifacts(run, name, folder)).read_bytes()
        except Exception as error:  # each kind of artifact store has its own errors
            raise InputError(f"Cannot read {name} of the run {run}: {error}") from None


def _cell_result(store: Store, varied: dict[str, str], run: Any, options: Summary) -> CellResult:
    if run is None or run.info.status != "FINISHED":
        cause = run.data.tags.get("error", "").strip().rpartition("\n")[2] if run else ""
        return CellResult(varied, run.info.status if run else "NOT RUN", error=cause)
    data, identifier = run.data, run.info.run_id
    histories = {name: store.client.get_metric_history(identifier, name) for name in options.curves}
    return CellResult(
        varied,
        "FINISHED",
        metrics={
            k: v for k, v in sorted(data.metrics.items()) if "/" not in k and k not in _DEPENDS_ON_CACHE
        },
        verdict=data.tags.get("verdict", ""),
        violation=data.tags.get("bodhi.violation") == "1",
        alpha=float(data.params.get("alpha", "nan")),
        curves={name: {point.step: point.value for point in points} for name, points in histories.items()},
        setup={key: data.params[key] for key in _SETUP if data.params.get(key, "null") != "null"},
        pictures={name: _artifact(store, identifier, f"{name}.png") for name in options.pictures},
    )


def read_sweep(store: Store, parent: str) -> Sweep:
    manifest = SWEEP.upgraded(json.loads(_artifact(store, parent, MANIFEST)), "This sweep")
    options = Summary(**manifest["summary"])
    # Sorted so that the newest finished run of each cell wins.
    runs = sorted(
        store.children(parent), key=lambda run: (run.info.status == "FINISHED", run.info.start_time)
    )
    latest = {run.data.tags.get("bodhi.cell"): run for run in runs}
    chosen = [latest.get(cell["key"]) for cell in manifest["cells"]]
    cells = [
        _cell_result(store, c["varied"], run, options)
        for c, run in zip(manifest["cells"], chosen, strict=True)
    ]
    setup = {key: dict.fromkeys(cell.setup[key] for cell in cells if key in cell.setup) for key in _SETUP}
    headline = [name for run in chosen if run for name in run.data.tags.get("bodhi.headline", "").split(",")]
    return Sweep(
        title=options.title or store.client.get_run(parent).info.run_name,
        note=options.note or "",
        setup=" ".join(f"{key}={','.join(values)}" for key, values in setup.items() if values),
        cells=cells,
        metrics=list(options.metrics or dict.fromkeys(headline)),
        x=options.x,
        over=options.over,
    )


def _write_texts(folder: Path, sweep: Sweep) -> list[Path]:
    write_text(folder / "summary.md", to_markdown(sweep.readable))
    write_text(folder / "summary.tex", to_latex(sweep.readable))
    return [folder / "summary.md", folder / "summary.tex"]


def write_sweep(folder: Path, sweep: Sweep) -> list[Path]:
    """Write the summary in every format, and return the files for the parent run."""
    return [*write_page(folder, sweep_page(sweep)), *_write_texts(folder, sweep)]


def show_sweep(folder: Path, sweep: Sweep) -> None:
    out, frame = terminal(), replace(sweep, metrics=sweep.shown[:4]).table(intervals=False)
    out.print(sweep.title, style="bold")
    for sentence in sweep.lead():
        out.print(sentence)
    table = TerminalTable(*map(str, frame.columns))
    for column in table.columns:
        column.overflow = "fold"
    for row in frame.head(_TERMINAL_ROWS).itertuples(index=False):
        table.add_row(*map(str, row))
    out.print(table)
    out.print(f"Summary: {folder / 'report.html'}", soft_wrap=True)


def find_sweep(store: Store, wanted: str | None) -> Any:
    """Return the newest sweep, or the newest with this name or run id."""
    sweeps = store.search("tags.`bodhi.kind` = 'sweep'")
    require((sweeps, "This store has no sweep: check workdir, or run one with -m."))
    for run in sweeps:
        if wanted is None or wanted == run.info.run_name or run.info.run_id.startswith(wanted):
            return run
    known = ", ".join(f"{run.info.run_name} ({run.info.run_id[:8]})" for run in sweeps[:10])
    raise InputError(f"task.sweep={wanted} is not a sweep in this store. The latest are: {known}.")


def report(context: Context, workdir: str, sweep: str | None = None) -> Outcome:
    """Rebuild a past sweep's summary from the store alone."""
    store = open_store(Path(workdir).expanduser().resolve())
    parent = find_sweep(store, sweep).info.run_id
    found = read_sweep(store, parent)
    _write_texts(context.folder, found)
    return Outcome(
        {"sweep": parent, "cells": len(found.cells), "unfinished": found.unfinished}, sweep_page(found)
    )
