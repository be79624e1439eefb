"""Hydra's job, as a run by itself or as a cell of a sweep."""

import shutil
from contextlib import suppress
from pathlib import Path
from typing import Any

from hydra.core.hydra_config import HydraConfig
from hydra.core.utils import env_override
from omegaconf import DictConfig, read_write

from bodhi_exp.app.command import Command
from bodhi_exp.app.config.job import Job, build_job
from bodhi_exp.app.config.overrides import key_of, typed, within
from bodhi_exp.app.failures import MISTAKE, SUCCESS, VIOLATION, JobError, diagnose, is_preemption
from bodhi_exp.app.output import show_outcome
from bodhi_exp.app.runner import invocation, perform, run_tracked, run_untracked, workspace_of
from bodhi_exp.app.sweeps.cells import Cell, Roster
from bodhi_exp.app.sweeps.launched import Launched
from bodhi_exp.app.sweeps.workers import Crew
from bodhi_exp.app.tracking.folder import earlier_files
from bodhi_exp.app.tracking.record import RunRecord
from bodhi_exp.app.tracking.tracker import Connection, Tracker
from bodhi_exp.core.errors import InputError, nearest
from bodhi_exp.core.progress import console, warn
from bodhi_exp.core.torchrun import torchrun_rank
from bodhi_exp.reporting.folder import plain_metrics
from bodhi_exp.tasks.base import Launch, in_turn


def _launch(job: Job, hydra: Any, command: Command) -> Launch:
    """Return what runs a single run's pieces of work. Hydra itself gives a launcher nothing but sweeps."""
    if job.task.has_pieces and not hydra.launcher._target_.endswith("BasicLauncher"):
        return Launched(command, job.workdir, (job.settings_key, job.key)) if job.tracked else in_turn
    for key in map(key_of, command.overrides):
        if within(key, "hydra.launcher", "hydra/launcher"):
            warn(f"{key} is not used: it is for a comparison, or for a sweep, which needs -m.")
    return in_turn


def _single_run(config: DictConfig, hydra: Any, command: Command) -> dict[str, Any]:
    workspace, folder = workspace_of(command.id), Path(hydra.runtime.output_dir).resolve()
    job = build_job(config, workspace.built)
    if torchrun_rank():  # rank 0 alone reports and logs the run
        perform(job, workspace.context(job, folder))
        return {}
    workspace.warn_of_unused(job)
    launch, asked = _launch(job, hydra, command), invocation(hydra, command.config_dir, job.workdir)
    if job.tracked:
        name = " ".join(job.choices.get(g, g) for g in ("task", "backbone", "dataset") if job.usage.uses(g))
        connection = workspace.connection(job.workdir).open()
        tracker = Tracker(RunRecord(name, command=asked), folder, connection)
        outcome = run_tracked(job, workspace, tracker, "hydra.run.dir", launch)
        if isinstance(launch, Launched):
            shutil.rmtree(launch.folder, ignore_errors=True)
        show_outcome(folder, outcome)  # before MLflow is told, as it may be slow to answer
        tracker.sync()
        connection.advise(folder)
    else:
        if job.task.is_experiment:  # a dry run, which must refuse what the real one would
            Connection(job.workdir, look=True).open()
            earlier_files(folder, RunRecord.read(folder), "hydra.run.dir", job.task.writes)
        outcome, written = run_untracked(job, workspace, folder, asked)
        show_outcome(written, outcome)
    command.status = VIOLATION if outcome.violation else SUCCESS
    return plain_metrics(outcome.metrics)


def _cell(config: DictConfig, hydra: Any, command: Command, roster: Roster, cell: Cell) -> Any:
    workspace, folder = workspace_of(command.id), Path(hydra.runtime.output_dir).resolve()
    tracker = roster.tracker(cell, folder, workspace.connection(Path(roster.workdir)))
    tracker.record.command = invocation(hydra, command.config_dir, Path(roster.workdir))
    try:
        job = build_job(config, workspace.built, judge=not cell.key)
        if job.settings_key == cell.settings_key and not cell.key.startswith(job.key):
            raise InputError("The data, weights or code changed after the sweep began: run it again.")
        if not cell.key:  # it was not planned, so nobody has looked at it yet
            workspace.warn_of_unused(job)
            earlier = RunRecord.read(folder)
            if (
                earlier
                and (earlier.key, earlier.parent) == (job.key, roster.parent)
                and earlier.is_whole(folder)
            ):
                return _objective(job, earlier)
        tracker.record.key = job.key
        run_tracked(job, workspace, tracker, "hydra.sweep.dir")
    except (Exception, SystemExit) as error:
        if is_preemption(error):
            raise
        status, message = diagnose(error)
        console.print(f"{cell.title} failed: {message}")
        if tracker.record.status == "RUNNING":  # it never started
            with suppress(Exception):  # the folder may be what is wrong
                tracker.fail_to_start(status, message)
        raise JobError(status, message) from None
    tracker.sync()
    return _objective(job, tracker.record)


def _objective(job: Job, record: RunRecord) -> Any:
    """Return what a sweeper optimises: the `objective`'s value or values. With none, return all the metrics."""
    objective = job.settings.objective
    if objective is None:
        return record.metrics
    names = [objective] if isinstance(objective, str) else objective
    for name in names:
        if name not in record.metrics:
            advice = f"Nearest: {nearest(name, record.metrics)}."
            raise JobError(MISTAKE, f"objective={name} is not a number in this run's metrics.json. {advice}")
    return record.metrics[objective] if isinstance(objective, str) else [record.metrics[n] for n in names]


def run_job(config: DictConfig, command: Command) -> Any:
    """Run Hydra's current job. A failure is raised as a `JobError`, which Hydra passes to sweepers and callbacks."""
    hydra: Any = HydraConfig.get()
    if command.sweep_folder:
        roster = Roster.read(command.sweep_folder)
        crew = Crew(roster.folder, roster.origin, roster.owner, roster.workers)
        crew.settle_in(command.config_dir, config.device)
        cell = roster.cell(typed(hydra), hydra.job.num)
        with read_write(hydra.job):
            hydra.job.num = cell.number  # a launcher counts only the cells that are left
        with env_override(dict(hydra.job.env_set)):  # again, as they may refer to that number
            return _cell(config, hydra, command, roster, cell)
    try:
        return _single_run(config, hydra, command)
    except (Exception, SystemExit) as error:
        command.error = JobError(*diagnose(error))
        raise command.error from None
