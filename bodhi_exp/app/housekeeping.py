"""The tasks that are not experiments: `task=cache`, `task=upload` and `task=ui`."""

import os
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, NoReturn

import pandas as pd
from pydantic import Field

from bodhi_exp.app.dashboard import addresses
from bodhi_exp.app.tracking import record
from bodhi_exp.app.tracking.record import RunRecord
from bodhi_exp.app.tracking.store import Store, StoreError
from bodhi_exp.core.errors import InputError
from bodhi_exp.core.files import existing_folder
from bodhi_exp.reporting.page import Page, Table
from bodhi_exp.tasks.base import Context, Outcome, Task


@dataclass(frozen=True, kw_only=True)
class cache(Task):
    """Shows the cache's size, after bringing it within its limit or emptying it."""

    cache_limit_gb: float
    clear: bool = False

    is_experiment = False

    def run(self, context: Context) -> Outcome:
        context.cache.shrink(0 if self.clear else self.cache_limit_gb * 1e9)
        return self.dry_run(context)

    def dry_run(self, context: Context) -> Outcome:
        usage = sorted(context.cache.usage().items())
        frame = pd.DataFrame(
            [(kind, n, size / 1e9) for kind, (n, size) in usage], columns=["kind", "entries", "gb"]
        )
        lead = [
            f"{context.cache.folder} holds {frame.gb.sum():.3g} GB, of a limit of {self.cache_limit_gb:g} GB."
        ]
        metrics = {"entries": int(frame.entries.sum()), "bytes": sum(size for _, (_, size) in usage)}
        sizes = {f"{kind}_gb": size / 1e9 for kind, (_, size) in usage}
        return Outcome(
            {**metrics, **sizes}, Page("Cache", lead, [Table("cache", "By kind", frame)]), ["entries", *sizes]
        )


def _uploaded(found: int, sent: int) -> Outcome:
    lead = f"{found} runs were found, and {sent} were sent to MLflow."
    return Outcome({"runs": found, "sent": sent}, Page("Upload", [lead]))


@dataclass(frozen=True, kw_only=True)
class upload(Task):
    """Sends MLflow the ended runs in and below a folder that it lacks, or whose end it missed."""

    workdir: str
    folder: str | None = None

    is_experiment = False

    def _ended_runs(self) -> list[tuple[RunRecord, Path]]:
        """Return the runs with their folders, sweeps first. A cell's sweep may lie above the folder."""
        top = existing_folder(self.folder or self.workdir, "task.folder").resolve()
        folders = [*reversed(top.parents), *sorted(path.parent for path in top.rglob(record.FILE))]
        runs = [(run, place) for place in folders if (run := RunRecord.read(place)) and run.name]
        wanted = {run.parent for run, place in runs if place.is_relative_to(top)}
        runs = [(run, place) for run, place in runs if place.is_relative_to(top) or run.id in wanted]
        ended = [(run, place) for run, place in runs if run.status != "RUNNING" or run.is_sweep]
        return sorted(ended, key=lambda item: not item[0].is_sweep)

    def dry_run(self, context: Context) -> Outcome:
        runs = self._ended_runs()
        Store.of(self.workdir, look=True)
        return _uploaded(len(runs), 0)

    def run(self, context: Context) -> Outcome:
        runs, sent = self._ended_runs(), 0
        store = Store.of(self.workdir)
        try:
            for run, place in runs:
                if parent := next((other.run_id for other, _ in runs if other.id == run.parent), None):
                    run.tags["mlflow.parentRunId"] = parent
                run.tags["folder"] = str(place)
                sent += store.catch_up(run, place)
        except Exception as error:  # MLflow passes on its drivers' own errors
            raise StoreError.of(store.uri, error) from None
        return _uploaded(len(runs), sent)


@dataclass(frozen=True, kw_only=True)
class ui(Task):
    """Replaces this process with the MLflow dashboard, served on loopback only."""

    workdir: str
    port: Annotated[int, Field(ge=1, le=65535, description="be from 1 to 65535")] = 5000

    is_experiment = False

    def run(self, context: Context) -> NoReturn:
        store = Store.of(self.workdir)
        if store.uri.startswith(("http", "databricks")):
            raise InputError(
                "MLFLOW_TRACKING_URI names a server, which has its own dashboard: open that address."
            )
        print(*addresses(store, f"http://127.0.0.1:{self.port}"), sep="\n", flush=True)
        os.environ.setdefault("MLFLOW_SERVER_ENABLE_JOB_EXECUTION", "false")  # saves 3 GB
        server = f"-m mlflow server --no-serve-artifacts --host 127.0.0.1 --port {self.port} --workers 1"
        os.execv(sys.executable, [sys.executable, *server.split(), "--backend-store-uri", store.uri])
