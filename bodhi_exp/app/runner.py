"""Running a job's task in its folder, and recording how it really ended."""

import json
import os
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from datetime import datetime
from functools import lru_cache
from pathlib import Path
from typing import Any

from bodhi_exp.app.config.job import Job, versions
from bodhi_exp.app.config.overrides import typed
from bodhi_exp.app.config.reads import Reads
from bodhi_exp.app.config.usage import complaints
from bodhi_exp.app.failures import SUCCESS, VIOLATION
from bodhi_exp.app.tracking.folder import is_free
from bodhi_exp.app.tracking.notes import run_note
from bodhi_exp.app.tracking.record import Invocation, RunRecord
from bodhi_exp.app.tracking.tracker import STATE, Connection, Tracker
from bodhi_exp.core.cache import Cache
from bodhi_exp.core.devices import choose_device
from bodhi_exp.core.files import WORKDIR_MARK
from bodhi_exp.core.hub import dry_run, revisions
from bodhi_exp.core.progress import Watch, unwatched, warn
from bodhi_exp.reporting.folder import ROWS_FILE, plain_metrics, result_files
from bodhi_exp.tasks.base import Context, Latest, Launch, Outcome, in_turn


@dataclass
class Workspace:
    """What the runs of one command share within a process: components, their models, the cache and MLflow."""

    built: dict[str, Any] = field(default_factory=dict)
    warned: set[str] = field(default_factory=set)
    reads: Reads = field(default_factory=Reads)
    _caches: dict[tuple[Path, float], Cache] = field(default_factory=dict)
    _connections: dict[Path, Connection] = field(default_factory=dict)
    _latest: tuple[Mapping[str, str], Latest] = field(default_factory=lambda: ({}, Latest()))

    def connection(self, workdir: Path) -> Connection:
        """Return the one connection to MLflow that the command has for a work directory."""
        return self._connections.setdefault(workdir, Connection(workdir))

    def context(self, job: Job, folder: Path, log: Watch = unwatched) -> Context:
        """Return what a job's task runs with: its folder, the shared cache, its device and its seed."""
        if not (job.workdir / WORKDIR_MARK).exists():
            job.workdir.mkdir(parents=True, exist_ok=True)
            (job.workdir / WORKDIR_MARK).touch()
        place = job.workdir / "cache", job.settings.cache_limit_gb
        cache, device = self._caches.setdefault(place, Cache(*place)), choose_device(job.settings.device)
        if self._latest[0] != job.environment:  # which a component may read
            self._latest = job.environment, Latest()
        return Context(folder, cache, device, job.settings.seed, log, self._latest[1])

    def warn_of_unused(self, job: Job) -> None:
        """Warn of each given setting that a job ignores, once for the whole command."""
        self._warn_once(complaints(job.given, [job.usage])[1])

    def warn_of_unread(self, job: Job) -> None:
        """Warn of each further one that a finished job turned out to ignore."""
        unread = self.reads.unread(job, job.given)
        self._warn_once(f"{name} is not used: nothing in this run read it." for name in unread)

    def _warn_once(self, messages: Iterable[str]) -> None:
        for message in messages:
            if message not in self.warned:
                self.warned.add(message)
                warn(message)


@lru_cache(maxsize=1)
def workspace_of(command: str) -> Workspace:
    """Return this process's workspace for the command with this id."""
    return Workspace()


def invocation(hydra: Any, config_dir: Path | None, workdir: Path) -> Invocation:
    """Return what `--rerun` needs to know of a job or a sweep, given its `hydra` node."""
    choices = {
        group: option for group, option in hydra.runtime.choices.items() if option and "/" not in group
    }
    parts = str(config_dir) if config_dir else None
    return Invocation(typed(hydra), choices, hydra.runtime.cwd, parts, str(workdir), hydra.job.config_name)


def perform(job: Job, context: Context) -> Outcome:
    """Call a job's task, and record nothing."""
    if not job.settings.dry_run:
        return job.task.run(context)
    with dry_run():
        if job.task.is_experiment:
            job.check_inputs()
        return job.task.dry_run(context)


def _store_outcome(job: Job, tracker: Tracker, outcome: Outcome) -> None:
    """Write a result into its folder, and end its record. MLflow is not told yet."""
    record, metrics = tracker.record, plain_metrics(outcome.metrics)
    written = tracker.write(result_files(metrics, outcome.page, outcome.rows))
    shared = [name for name, shareable in written.items() if shareable]
    record.attachments = ["config.yaml", *shared]
    if job.settings.log_full_report:
        record.attachments.append("report.html")
    record.needs = [
        "metrics.json",
        *(name for name in (ROWS_FILE, *STATE) if (tracker.folder / name).exists()),
    ]
    record.metrics = {name: float(value) for name, value in metrics.items() if isinstance(value, int | float)}
    record.tags |= {name: value for name, value in metrics.items() if isinstance(value, str)}
    record.tags["bodhi.headline"] = ",".join(outcome.headline)
    record.tags["bodhi.violation"] = str(int(outcome.violation))
    if outcome.rows:
        record.tags["bodhi.rows"] = str(len(outcome.rows))
    if outcome.findings:
        record.tags["bodhi.findings"] = "\n".join(outcome.findings)
    if commits := revisions():
        record.tags["revisions"] = json.dumps(commits, sort_keys=True)
    record.note = run_note(outcome.page, {name: metrics.get(name) for name in outcome.headline})
    tracker.note(outcome.series)
    record.end("FINISHED", VIOLATION if outcome.violation else SUCCESS)
    tracker.save()


def run_tracked(
    job: Job, workspace: Workspace, tracker: Tracker, setting: str, launch: Launch = in_turn
) -> Outcome:
    """Run a job in its tracker's folder, which `setting` chose. The caller then tells MLflow that it has finished."""
    # A missing file, model or device is found before an earlier result is moved.
    record, fingerprints = tracker.record, job.fingerprints
    context = replace(workspace.context(job, tracker.folder, tracker.log), launch=launch)
    record.parameters, record.command = job.parameters(), replace(record.command, environment=job.environment)
    record.tags |= {f"fingerprint.{part}": value for part, value in fingerprints.items()}
    record.tags |= {f"version.{library}": version for library, version in versions().items()}
    record.tags["device"] = str(context.device)
    tracker.claim(setting, job.task.writes)
    with tracker.running():
        tracker.write_config(job.config)  # there even if the task fails
        outcome = perform(job, context)
        _store_outcome(job, tracker, outcome)
    if launch is in_turn:  # what other processes read is not seen here
        workspace.warn_of_unread(job)
    return outcome


def run_untracked(
    job: Job, workspace: Workspace, folder: Path, command: Invocation | None = None
) -> tuple[Outcome, Path | None]:
    """Run housekeeping or a dry run. Return the outcome, and its folder if it was written."""
    outcome = perform(job, workspace.context(job, folder))
    if job.settings.dry_run and not is_free(folder):
        return outcome, None
    needs_no_report = job.settings.dry_run or folder == job.workdir
    if folder == job.workdir:  # the cache's, which Hydra need not make, as the disk may be full
        folder = folder / "runs" / f"{datetime.now():%Y-%m-%d_%H-%M-%S}_{os.urandom(3).hex()}"
    tracker = Tracker(RunRecord("", command=command or Invocation()), folder, None)
    try:
        tracker.claim("hydra.run.dir")
        tracker.write_config(job.config)
        _store_outcome(job, tracker, outcome)
    except OSError as error:
        if not needs_no_report:
            raise
        warn(f"No report was written: {error.strerror}.")
        return outcome, None
    return outcome, folder
