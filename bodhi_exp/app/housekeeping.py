"""The tasks that are not experiments: `task=cache`, `task=upload` and `task=ui`."""

import os
import sys
from pathlib import Path
from typing import NoReturn

import pandas as pd

from bodhi_exp.app.tracking import record
from bodhi_exp.app.tracking.record import RunRecord
from bodhi_exp.app.tracking.store import Store, StoreError, tracking_uri
from bodhi_exp.core.errors import InputError, require
from bodhi_exp.core.files import existing_folder
from bodhi_exp.reporting.page import Page, Table
from bodhi_exp.tasks.base import Context, Outcome


def cache(context: Context, cache_limit_gb: float, clear: bool = False) -> Outcome:
    """Show the cache's size, after bringing it within its limit or emptying it."""
    if not context.dry_run:
        context.cache.shrink(0 if clear else cache_limit_gb * 1e9)
    usage = sorted(context.cache.usage().items())
    frame = pd.DataFrame(
        [(kind, n, size / 1e9) for kind, (n, size) in usage], columns=["kind", "entries", "gb"]
    )
    lead = [f"{context.cache.folder} holds {frame.gb.sum():.3g} GB, of a limit of {cache_limit_gb:g} GB."]
    metrics = {"entries": int(frame.entries.sum()), "bytes": sum(size for _, (_, size) in usage)}
    sizes = {f"{kind}_gb": size / 1e9 for kind, (_, size) in usage}
    return Outcome(
        {**metrics, **sizes}, Page("Cache", lead, [Table("cache", "By kind", frame)]), ["entries", *sizes]
    )


def upload(context: Context, workdir: str, folder: str | None = None) -> Outcome:
    """Send MLflow the ended runs in and below a folder that it lacks, or whose end it missed."""
    top = existing_folder(folder or workdir, "task.folder").resolve()
    # A cell's sweep may lie above the folder, and must be sent first.
    folders = [*reversed(top.parents), *sorted(path.parent for path in top.rglob(record.FILE))]
    runs = [(run, place) for place in folders if (run := RunRecord.read(place)) and run.name]
    wanted = {run.parent for run, place in runs if place.is_relative_to(top)}
    runs = [(run, place) for run, place in runs if place.is_relative_to(top) or run.id in wanted]
    ended, sent = [(run, place) for run, place in runs if run.status != "RUNNING" or run.is_sweep], 0
    store = Store(tracking_uri(Path(workdir)), Path(workdir), look=context.dry_run)
    try:
        for run, place in [] if context.dry_run else sorted(ended, key=lambda item: not item[0].is_sweep):
            if parent := next((other.run_id for other, _ in runs if other.id == run.parent), None):
                run.tags["mlflow.parentRunId"] = parent
            run.tags["folder"] = str(place)
            sent += store.catch_up(run, place)
    except Exception as error:  # MLflow passes on its drivers' own errors
        raise StoreError.of(store.uri, error) from None
    lead = f"{len(ended)} runs were found, and {sent} were sent to MLflow."
    return Outcome({"runs": len(ended), "sent": sent}, Page("Upload", [lead]))


def ui(workdir: str, port: int = 5000) -> NoReturn:
    """Replace this process with the MLflow dashboard, served on loopback only."""
    require((0 < port < 65536, f"task.port={port} must be from 1 to 65535."))
    store = Store(tracking_uri(Path(workdir)), Path(workdir))
    if store.uri.startswith(("http", "databricks")):
        raise InputError(
            "MLFLOW_TRACKING_URI names a server, which has its own dashboard: open that address."
        )
    print(f"Dashboard: http://127.0.0.1:{port}/#/experiments/{store.experiment}/runs", flush=True)
    os.environ.setdefault("MLFLOW_SERVER_ENABLE_JOB_EXECUTION", "false")  # saves 3 GB
    options = ["--backend-store-uri", store.uri, "--host", "127.0.0.1", "--port", str(port), "--workers", "1"]
    os.execv(sys.executable, [sys.executable, "-m", "mlflow", "server", "--no-serve-artifacts", *options])
