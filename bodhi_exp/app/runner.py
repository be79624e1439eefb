"""Hydra's job: build the task, run it in its folder, and record how it really ended."""

import json
import os
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from datetime import datetime
from functools import lru_cache
from pathlib import Path
from typing import Any

from hydra.core.hydra_config import HydraConfig
from hydra.core.utils import env_override
from omegaconf import DictConfig, read_write

from bodhi_exp.app.config.job import SWEEP_VARIABLE, Job, build_job, versions
from bodhi_exp.app.config.overrides import typed
from bodhi_exp.app.config.usage import complaints
from bodhi_exp.app.failures import MISTAKE, SUCCESS, VIOLATION, JobError, diagnose, is_preemption
from bodhi_exp.app.output import show_outcome, write_config
from bodhi_exp.app.state import CURRENT, Command
from bodhi_exp.app.sweeps.cells import Cell, Roster
from bodhi_exp.app.sweeps.workers import settle_in
from bodhi_exp.app.tracking.folder import earlier_files, is_free
from bodhi_exp.app.tracking.notes import run_note
from bodhi_exp.app.tracking.record import Invocation, RunRecord
from bodhi_exp.app.tracking.tracker import STATE, Connection, Tracker
from bodhi_exp.core.cache import Cache
from bodhi_exp.core.devices import choose_device
from bodhi_exp.core.errors import nearest, require
from bodhi_exp.core.files import WORKDIR_MARK
from bodhi_exp.core.hub import dry_run, revisions
from bodhi_exp.core.progress import Watch, console, unwatched, warn
from bodhi_exp.core.torchrun import torchrun_rank
from bodhi_exp.reporting.folder import plain_metrics, result_files
from bodhi_exp.tasks.base import Context, Latest, Outcome


@dataclass
class Workspace:
    """What the runs of one command share within a process: components, their models, the cache and MLflow."""

    built: dict[str, Any] = field(default_factory=dict)
    warned: set[str] = field(default_factory=set)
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
        for message in complaints(job.given, [job.usage])[1]:
            if message not in self.warned:
                self.warned.add(message)
                warn(message)


@lru_cache(maxsize=1)
def workspace_of(command: str) -> Workspace:
    """Return this process's workspace for the command with this id."""
    return Workspace()


def invocation(hydra: Any, config_dir: Path | str | None, workdir: Path | None) -> Invocation:
    """Return what `--rerun` needs to know of a job or a sweep, given its `hydra` node."""
    choices = {
        group: option for group, option in hydra.runtime.choices.items() if option and "/" not in group
    }
    parts, home = (str(place) if place else None for place in (config_dir, workdir))
    return Invocation(typed(hydra), choices, hydra.runtime.cwd, parts, home, hydra.job.config_name)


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
    written = tracker.write(result_files(metrics, outcome.page))
    shared = [name for name, shareable in written.items() if shareable]
    record.attachments = ["config.yaml", *shared, *["report.html"] * job.settings.log_full_report]
    record.needs = ["metrics.json", *(name for name in STATE if (tracker.folder / name).exists())]
    record.metrics = {name: float(value) for name, value in metrics.items() if isinstance(value, int | float)}
    record.tags |= {name: value for name, value in metrics.items() if isinstance(value, str)}
    record.tags |= {
        "bodhi.headline": ",".join(outcome.headline),
        "bodhi.violation": str(int(outcome.violation)),
    }
    record.tags |= {"bodhi.findings": "\n".join(outcome.findings)} if outcome.findings else {}
    if commits := revisions():
        record.tags["revisions"] = json.dumps(commits, sort_keys=True)
    record.note = run_note(
        outcome.page, {name: metrics[name] for name in outcome.headline if name in metrics}
    )
    tracker.note(outcome.series)
    record.end("FINISHED", VIOLATION if outcome.violation else SUCCESS)
    tracker.save()


def _run_tracked(job: Job, workspace: Workspace, tracker: Tracker) -> Outcome:
    """Run a job in a folder that it has claimed."""
    record, context = tracker.record, workspace.context(job, tracker.folder, tracker.log)
    record.parameters, record.command = job.parameters(), replace(record.command, environment=job.environment)
    record.tags |= {f"fingerprint.{part}": value for part, value in job.fingerprints.items()}
    record.tags |= {f"version.{library}": version for library, version in versions().items()}
    record.tags["device"] = str(context.device)
    with tracker.running():
        tracker.will_write("config.yaml")
        write_config(tracker.folder, job.config)  # there even if the task fails
        _store_outcome(job, tracker, outcome := perform(job, context))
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
        tracker.will_write("config.yaml")
        write_config(folder, job.config)
        _store_outcome(job, tracker, outcome)
    except OSError as error:
        if not needs_no_report:
            raise
        warn(f"No report was written: {error.strerror}.")
        return outcome, None
    return outcome, folder


def _run_alone(config: DictConfig, hydra: Any, command: Command) -> dict[str, Any]:
    workspace, folder = workspace_of(command.id), Path(hydra.runtime.output_dir).resolve()
    job = build_job(config, workspace.built)
    if torchrun_rank():  # rank 0 alone reports and logs the run
        perform(job, workspace.context(job, folder))
        return {}
    workspace.warn_of_unused(job)
    asked = invocation(hydra, command.config_dir, job.workdir)
    if not job.tracked:
        if job.task.is_experiment:  # a dry run, which must refuse what the real one would
            Connection(job.workdir, look=True).open()
            earlier_files(folder, RunRecord.read(folder), "hydra.run.dir", job.task.writes)
        outcome, written = run_untracked(job, workspace, folder, asked)
        show_outcome(written, outcome)
    else:
        name = " ".join(job.choices.get(g, g) for g in ("task", "backbone", "dataset") if job.usage.uses(g))
        record = RunRecord(name, command=asked)
        tracker = Tracker(record, folder, connection := workspace.connection(job.workdir))
        job.fingerprints  # noqa: B018  (a missing file or model is found before an earlier result is moved)
        connection.open()
        tracker.claim("hydra.run.dir", job.task.writes)
        show_outcome(folder, outcome := _run_tracked(job, workspace, tracker))
        tracker.sync()
        connection.advise(folder)
    command.status = VIOLATION if outcome.violation else SUCCESS
    return plain_metrics(outcome.metrics)


def _run_cell(config: DictConfig, hydra: Any, roster: Roster, cell: Cell) -> Any:
    workspace, folder = workspace_of(roster.command), Path(hydra.runtime.output_dir).resolve()
    tracker = roster.tracker(cell, folder, workspace.connection(Path(roster.workdir)))
    tracker.record.command = invocation(hydra, roster.config_dir, Path(roster.workdir))
    claimed = False
    try:
        job = build_job(config, workspace.built, judge=not cell.key)
        changed = job.settings_key == cell.settings_key and not cell.key.startswith(job.key)
        require((not changed, "The data, weights or code changed after the sweep began: run it again."))
        if not cell.key:  # it was not planned, so nobody has looked at it yet
            workspace.warn_of_unused(job)
            earlier = RunRecord.read(folder)
            if (
                earlier
                and (earlier.key, earlier.parent) == (job.key, roster.parent)
                and earlier.is_whole(folder)
            ):
                return _returned(job, earlier)
        tracker.record.key = job.key
        tracker.claim("hydra.sweep.dir", job.task.writes)
        claimed = True
        _run_tracked(job, workspace, tracker)
    except (Exception, SystemExit) as error:
        if is_preemption(error):
            raise
        status, message = diagnose(error)
        console.print(f"{cell.title} failed: {message}")
        if tracker.record.status == "RUNNING":
            with suppress(Exception):  # the folder may be what is wrong
                roster.fail(tracker, status, message, claimed=claimed)
        raise JobError(status, message) from None
    tracker.sync()
    return _returned(job, tracker.record)


def _returned(job: Job, record: RunRecord) -> Any:
    """Return what a sweeper optimises: the `objective`'s value or values. With none, return all the metrics."""
    if (objective := job.settings.objective) is None:
        return record.metrics
    names = [objective] if isinstance(objective, str) else objective
    for name in names:
        if name not in record.metrics:
            advice = f"Nearest: {nearest(name, record.metrics)}."
            raise JobError(MISTAKE, f"objective={name} is not a number in this run's metrics.json. {advice}")
    return record.metrics[objective] if isinstance(objective, str) else [record.metrics[n] for n in names]


def run_job(config: DictConfig) -> Any:
    """Run Hydra's current job. A failure is raised as a `JobError`, which Hydra passes to sweepers and callbacks."""
    hydra: Any = HydraConfig.get()
    if sweep := hydra.job.env_set.get(SWEEP_VARIABLE):
        settle_in(roster := Roster.read(Path(sweep)), config.device)
        cell = roster.cell(typed(hydra), hydra.job.num)
        with read_write(hydra.job):
            hydra.job.num = cell.number  # a launcher counts only the cells that are left
        with env_override(dict(hydra.job.env_set)):  # again, as they may refer to that number
            return _run_cell(config, hydra, roster, cell)
    command = CURRENT.get(None) or Command([])
    try:
        return _run_alone(config, hydra, command)
    except (Exception, SystemExit) as error:
        command.error = JobError(*diagnose(error))
        raise command.error from None
