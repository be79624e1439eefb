"""`load_results`: runs as a table, from their folders and from the work directory's MLflow store."""

import os
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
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
from bodhi_exp.app.tracking.store import Store, local_uri
from bodhi_exp.core.errors import InputError
from bodhi_exp.core.files import existing_folder
from bodhi_exp.reporting.folder import RUN_FOLDER

_WORDS = {"null": None, "true": True, "false": False}
_TEXTS = ("verdict", "conclusion", "model")  # results that MLflow holds as tags


@dataclass(frozen=True)
class _Row:
    folder: Path
    status: str
    settings: Mapping[str, str]
    metrics: Mapping[str, Any]
    run_id: str | None = None
    sweep: Path | None = None


def _stored_metrics(folder: Path) -> dict[str, Any]:
    content = RUN_FOLDER.read(folder / "metrics.json")
    return {name: value for name, value in content.items() if name != RUN_FOLDER.version_key}


def _recorded(run: RunRecord, folder: Path, sweep: Path | None = None) -> _Row:
    has_file = run.status == "FINISHED" and (folder / "metrics.json").is_file()
    metrics = _stored_metrics(folder) if has_file else run.metrics
    return _Row(folder, "KILLED" if run.has_died else run.status, run.parameters, metrics, run.run_id, sweep)


def _in_folders(top: Path) -> Iterator[_Row]:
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


def _without_records(top: Path) -> Iterator[_Row]:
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
                yield _Row(folder, "FINISHED", settings, metrics, None, sweep)


def _saved(top: Path) -> Iterator[_Row]:
    """Yield the results that were saved from Python. They have neither a record nor a config."""
    for folder in sorted(path.parent for path in top.rglob("metrics.json")):
        of_a_run = record.FORMAT.is_at(folder / record.FILE) or is_ours(folder / "config.yaml")
        if not of_a_run and is_ours(folder / "metrics.json") and is_ours(folder / "summary.html"):
            yield _Row(folder, "FINISHED", {}, _stored_metrics(folder))


def _in_store(workdir: Path) -> Iterator[_Row]:
    """Yield the store's runs, oldest first. It knows those whose folders lie elsewhere or are gone."""
    runs = Store(local_uri(workdir), workdir, look=True).search("")
    folders = {run.info.run_id: Path(run.data.tags.get("folder", "")) for run in runs}
    for run in reversed(runs):
        tags, parent = run.data.tags, run.data.tags.get("mlflow.parentRunId")
        if "bodhi.format" in tags and tags.get("bodhi.kind") != "sweep" and "superseded" not in tags:
            metrics = {name: value for name, value in run.data.metrics.items() if "/" not in name}
            metrics |= {name: tags[name] for name in _TEXTS if name in tags}
            own = run.info.run_id
            yield _Row(folders[own], run.info.status, run.data.params, metrics, own, folders.get(parent))


def _runs(top: Path) -> list[_Row]:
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
    listed = {run.folder for run in stored.values()}
    return [*stored.values(), *(run for folder, run in older.items() if folder not in listed), *recorded]


def _typed(text: str) -> Any:
    for kind in (int, float):
        with suppress(ValueError):
            if str(number := kind(text)) == text:
                return number
    return _WORDS.get(text, text)


def load_results(folder: str | os.PathLike[str]) -> pd.DataFrame:
    """Return one row for each run in and below a folder, such as a sweep's, a work directory or a saved result's.

    The columns are the settings that were used, the metrics, `status`, `sweep` (the sweep's folder, if any),
    `run_id` (in MLflow) and `folder`. A metric that has a setting's name gets the suffix `_result`.
    """
    top = existing_folder(str(folder), "folder").resolve()
    runs = _runs(top)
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
