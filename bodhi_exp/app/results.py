"""`load_results`: runs as a table, from their folders and from the work directory's MLflow store."""

import os
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import pandas as pd

from bodhi_exp.app.config.overrides import leaves, show
from bodhi_exp.app.config.sources import read_config
from bodhi_exp.app.summary import MANIFEST, SWEEP
from bodhi_exp.app.sweeps.cells import attempts
from bodhi_exp.app.tracking import record
from bodhi_exp.app.tracking.folder import is_ours
from bodhi_exp.app.tracking.record import RunRecord
from bodhi_exp.app.tracking.store import TEXTS, Store, local_uri
from bodhi_exp.core.errors import InputError
from bodhi_exp.core.files import existing_folder
from bodhi_exp.reporting.folder import (
    ROWS_FILE,
    RUN_FOLDER,
    Row,
    read_rows,
    released_frontier,
    whole_rows,
)

_WORDS = {"null": None, "true": True, "false": False}


@dataclass(frozen=True)
class _Run:
    """A run. If it is a comparison it has `rows`, and `row_runs` are their ids in MLflow, if they are there."""

    folder: Path
    status: str
    settings: Mapping[str, str]
    metrics: Mapping[str, Any]
    run_id: str | None = None
    sweep: Path | None = None
    rows: Sequence[Row] = ()
    row_runs: Sequence[str] = ()

    def lines(self) -> list["_Run"]:
        """Return its lines in the table: one for each of its rows, or else one for itself."""
        lines = []
        for number, row in enumerate(whole_rows(self.rows, self.settings, self.metrics)):
            settings = {name: str(value) for name, value in row.settings.items()}
            run_id = self.row_runs[number] if number < len(self.row_runs) else None
            lines.append(_Run(self.folder, self.status, settings, row.metrics, run_id, self.sweep))
        return lines or [self]


def _stored_metrics(folder: Path) -> dict[str, Any]:
    content = RUN_FOLDER.read(folder / "metrics.json")
    return {name: value for name, value in content.items() if name != RUN_FOLDER.version_key}


def _released_frontier(folder: Path, metrics: Mapping[str, Any]) -> list[Row]:
    return released_frontier(metrics, lambda name: (folder / name).read_bytes())


def _recorded(run: RunRecord, folder: Path, sweep: Path | None = None) -> _Run:
    has_file = run.status == "FINISHED" and (folder / "metrics.json").is_file()
    metrics = _stored_metrics(folder) if has_file else run.metrics
    rows = []
    if run.status == "FINISHED":
        rows = read_rows(folder) if ROWS_FILE in run.files else _released_frontier(folder, metrics)
    status = "KILLED" if run.has_died else run.status
    return _Run(folder, status, run.parameters, metrics, run.run_id, sweep, rows, run.row_runs)


def _in_folders(top: Path) -> Iterator[_Run]:
    """Yield the runs that have a record. Of a sweep's cell, only the attempt that its summary counts."""
    for folder in sorted(path.parent for path in top.rglob(record.FILE)):
        if (run := RunRecord.read(folder)) is None or not run.name:  # housekeeping has no name
            continue
        if run.is_sweep:
            cells = SWEEP.read(folder / MANIFEST)["cells"] if (folder / MANIFEST).is_file() else None
            for one in attempts(folder, run.id).values():
                if one.record and (cells is None or any(cell["key"] == one.cell.tag for cell in cells)):
                    yield _recorded(one.record, one.folder, folder)
        elif run.parent is None or folder == top:
            yield _recorded(run, folder)


def _without_records(top: Path) -> Iterator[_Run]:
    """Yield the first release's finished runs, as far as their folders tell."""
    for folder in sorted(path.parent for path in top.rglob("metrics.json")):
        # MLflow's own copy, or a result that MLflow lists under its first folder.
        is_copy = folder.name == "artifacts" or folder.parent.name == "earlier"
        if is_copy or (folder / record.FILE).exists() or not is_ours(folder / "config.yaml"):
            continue
        with suppress(InputError):
            config, metrics = read_config(folder / "config.yaml"), _stored_metrics(folder)
            if config.get("dry_run") is False and not config["task"]["_target_"].startswith("bodhi_exp.app."):
                settings = {name: show(value) for name, value in leaves(config) if "_target_" not in name}
                sweep = folder.parent if (folder.parent / MANIFEST).is_file() else None
                if sweep and folder.name[4:].isdecimal():
                    settings |= SWEEP.read(sweep / MANIFEST)["cells"][int(folder.name[4:])]["varied"]
                yield _Run(
                    folder, "FINISHED", settings, metrics, None, sweep, _released_frontier(folder, metrics)
                )


def _saved(top: Path) -> Iterator[_Run]:
    """Yield the results that were saved from Python. They have neither a record nor a config."""
    for folder in sorted(path.parent for path in top.rglob("metrics.json")):
        of_a_run = record.FORMAT.is_at(folder / record.FILE) or is_ours(folder / "config.yaml")
        # The config in MLflow's copy of a run may name a task of the user's.
        is_copy = folder.name == "artifacts" and re.fullmatch("[0-9a-f]{32}", folder.parent.name)
        if (
            not (of_a_run or is_copy)
            and is_ours(folder / "metrics.json")
            and is_ours(folder / "summary.html")
        ):
            yield _Run(folder, "FINISHED", {}, _stored_metrics(folder), rows=read_rows(folder))


def _logged_row(run: Any) -> Row:
    """Return the row that a nested run holds. Its tags are its texts, but for MLflow's and our own marks."""
    texts = {name: text for name, text in run.data.tags.items() if not name.startswith(("mlflow.", "bodhi."))}
    return Row(run.data.params, run.data.metrics | texts)


def _in_store(workdir: Path) -> Iterator[_Run]:
    """Yield the store's runs, oldest first. It knows those whose folders lie elsewhere or are gone."""
    runs = Store(local_uri(workdir), workdir, look=True).search("")
    folders = {run.info.run_id: Path(run.data.tags.get("folder", "")) for run in runs}
    nested = defaultdict(list)
    for run in sorted(runs, key=lambda run: int(run.data.tags.get("bodhi.row", 0))):
        if run.data.tags.get("bodhi.kind") == "row" and run.info.status == "FINISHED":
            nested[run.data.tags["mlflow.parentRunId"]].append(run)
    for run in reversed(runs):
        tags, parent = run.data.tags, run.data.tags.get("mlflow.parentRunId")
        if (
            "bodhi.format" in tags
            and tags.get("bodhi.kind") not in ("sweep", "row")
            and "superseded" not in tags
        ):
            metrics = {name: value for name, value in run.data.metrics.items() if "/" not in name}
            metrics |= {name: tags[name] for name in TEXTS if name in tags}
            own = run.info.run_id
            rows, ids = list(map(_logged_row, nested[own])), [row.info.run_id for row in nested[own]]
            # Each nested run is whole already, and the run's own figures may be one row's.
            yield _Run(
                folders[own], run.info.status, run.data.params, {} if rows else metrics, own, folders.get(parent),
                rows, ids,
            )  # fmt: skip


def _runs(top: Path) -> list[_Run]:
    recorded = [*_in_folders(top), *_saved(top)]
    older = {run.folder: run for run in _without_records(top)}
    workdir = next((folder for folder in (top, *top.parents) if (folder / "mlflow.db").is_file()), None)
    if workdir is None or (workdir != top and not older):
        return [*older.values(), *recorded]
    known, sweeps = {run.run_id for run in recorded}, {run.sweep for run in recorded} - {None}
    # Oldest first, so a cell's last attempt wins. Single runs may have followed each other in one folder.
    stored = {
        run.folder if run.sweep else run.run_id: run
        for run in _in_store(workdir)
        if (run.folder in older or workdir == top) and run.run_id not in known and run.sweep not in sweeps
    }
    listed = {run.folder: key for key, run in stored.items()}
    for folder, key in listed.items():  # the files in a folder are its last run's
        if folder in older and stored[key].status == "FINISHED":
            stored[key] = replace(stored[key], rows=older[folder].rows)
    return [*stored.values(), *(run for folder, run in older.items() if folder not in listed), *recorded]


def _typed(text: str) -> Any:
    for kind in (int, float):
        with suppress(ValueError):
            number = kind(text)
            if str(number) == text:
                return number
    return _WORDS.get(text, text)


def load_results(folder: str | os.PathLike[str]) -> pd.DataFrame:
    """Return one row for each run in and below a folder, such as a sweep's, a work directory or a saved result's.

    A comparison, such as a frontier, gives one row for each of its own. The columns are the settings that were
    used, the metrics, `status`, `sweep` (the sweep's folder, if any), `run_id` (in MLflow) and `folder`.
    A metric that has a setting's name gets the suffix `_result`.
    """
    top = existing_folder(str(folder), "folder").resolve()
    runs = [line for run in _runs(top) for line in run.lines()]
    if not runs:
        raise InputError(f"{top} holds no run: give a sweep's folder, a workdir, or a saved result's folder.")
    settings = pd.DataFrame([{name: _typed(value) for name, value in run.settings.items()} for run in runs])
    places = pd.DataFrame(
        {
            "status": run.status,
            "sweep": run.sweep and str(run.sweep),
            "run_id": run.run_id,
            "folder": str(run.folder),
        }
        for run in runs
    )
    metrics = pd.DataFrame([{k: v for k, v in run.metrics.items() if v is not None} for run in runs])
    metrics = metrics.rename(columns={name: f"{name}_result" for name in settings})
    table = pd.concat([settings.sort_index(axis=1), metrics], axis=1)
    return table.rename(columns={name: f"{name}_result" for name in places}).join(places)
