"""The default sweeper: it checks a grid before running it, resumes it, and goes on after a failed cell."""

from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import BrokenExecutor
from contextlib import suppress
from pathlib import Path

from hydra.core.config_loader import ConfigLoader
from hydra.core.utils import JobReturn
from hydra.plugins.launcher import Launcher
from omegaconf import DictConfig, OmegaConf

from bodhi_exp.app.command import Command
from bodhi_exp.app.config.overrides import key_of, literal, typed
from bodhi_exp.app.failures import MISTAKE, SUCCESS
from bodhi_exp.app.output import terminal
from bodhi_exp.app.runner import run_untracked, workspace_of
from bodhi_exp.app.summary import sweep_in_folder
from bodhi_exp.app.sweeps.cells import Cell, Roster
from bodhi_exp.app.sweeps.parent import SWEEPERS_FILES, Parent, content_of, sweep_lock
from bodhi_exp.app.sweeps.plan import GridPlan, plan_grid
from bodhi_exp.app.sweeps.terminal import show_sweep
from bodhi_exp.app.tracking.folder import earlier_files
from bodhi_exp.app.tracking.record import RunRecord
from bodhi_exp.app.tracking.tracker import Connection
from bodhi_exp.core.errors import InputError
from bodhi_exp.core.hub import dry_run
from bodhi_exp.core.progress import batches, console, track, warn


def _launch(launcher: Launcher, cells: Sequence[Cell], parent: Parent, command: Command) -> list[JobReturn]:
    """Run cells at once. One that kills its worker takes joblib's others with it, so those are tried again."""
    # A launcher numbers its jobs without gaps, and the subfolder may follow the number.
    jobs = [list(cell.overrides) for cell in cells]
    for number, (cell, job) in enumerate(zip(cells, jobs, strict=True), cells[0].number):
        if cell.number != number:
            job.append(f"hydra.sweep.subdir={literal(cell.subdir)}")
    try:
        return list(launcher.launch(jobs, initial_job_idx=cells[0].number))
    except BrokenExecutor:
        if len(cells) == 1:
            return []
        started = {n: one for n, one in parent.attempts().items() if one.command == command.id}
        suspects = [[cell] for cell in cells if cell.number in started and not started[cell.number].has_ended]
        if not suspects:
            raise
    groups = [*suspects, [cell for cell in cells if cell.number not in started]]
    return [result for group in groups if group for result in _launch(launcher, group, parent, command)]


def _dry_run(plan: GridPlan, folder: Path, command: Command) -> None:
    connection = Connection(plan.job.workdir, look=True).open()
    earlier = None if plan.job.settings.force else Parent.resumable(connection, plan.identity, plan.cells)
    if earlier is None:
        earlier_files(folder, RunRecord.read(folder), "hydra.sweep.dir", SWEEPERS_FILES[:1])
    failed = [(cell, cell.failure[1]) for cell in plan.cells if cell.failure]
    for cell, message in failed:
        console.print(f"{cell.title} would fail: {message}")
    outcome, _ = run_untracked(plan.job, workspace_of(command.id), folder)
    done = f", and {len(earlier.finished(plan.cells))} have finished already" if earlier else ""
    ready = f"{len(plan.cells) - len(failed)} of {len(plan.cells)} cells are ready{done}."
    terminal().print(f"{ready} The first:", *outcome.page.lead)
    command.status = MISTAKE if failed else SUCCESS


def _record_refused(cells: Sequence[Cell], parent: Parent, roster: Roster) -> None:
    """Record the cells that failed their check, and are never launched."""
    for cell in cells:
        if cell.failure:
            console.print(f"{cell.title} failed: {cell.failure[1]}")
            with suppress(InputError):  # its folder holds the user's files
                tracker = roster.tracker(cell, parent.folder / cell.subdir, parent.connection)
                tracker.fail_to_start(*cell.failure)


def run_grid(
    command: Command, config: DictConfig, loader: ConfigLoader, make_launcher: Callable[[], Launcher]
) -> list[JobReturn]:
    """Run the cells that have not finished, and sum up."""
    workspace, folder = workspace_of(command.id), Path(config.hydra.sweep.dir).resolve()
    with dry_run(config.dry_run is True):
        plan = plan_grid(config, loader, typed(config.hydra), config.hydra.sweeper.params or {}, workspace)
    cells, settings, results = plan.cells, plan.job.settings, list[JobReturn]()
    if settings.dry_run:
        _dry_run(plan, folder, command)
        return results
    name = plan.job.choices.get("experiment") or f"sweep of {', '.join(cells[0].varied) or 'one cell'}"
    connection = workspace.connection(plan.job.workdir).open()
    with sweep_lock(plan.job.workdir, plan.identity):
        earlier = None if settings.force else Parent.resumable(connection, plan.identity, cells)
        if earlier and command.again and earlier.record.status == "FINISHED":
            earlier = None
        parent = earlier or Parent.new(folder, connection, name, plan.identity, plan.parameters)
        finished = parent.finished(cells)
        pending = [cell for cell in cells if not cell.failure and cell.number not in finished]
        console.print(f"{name}: {len(pending)} cells to run, {len(finished)} already finished.")
        if parent.folder != folder and "hydra.sweep.dir" in map(key_of, command.overrides):
            warn(
                f"hydra.sweep.dir is not used: this sweep is in {parent.folder}. force=true begins a new one."
            )
        if earlier and parent.is_complete(finished, cells, settings.summary):
            command.status, command.sweep_folder = parent.record.exit_status, parent.folder
            if not command.quiet:
                show_sweep(parent.folder, sweep_in_folder(parent.folder))
            return results
        parent.record.tags["bodhi.content"] = content_of(cells)
        with parent.running(config, command, max(1, len(pending)), cells=cells) as roster:
            # Every cell's config is composed from these overrides, and a resumed sweep has its old folder.
            config.hydra.overrides.hydra.append(f"hydra.sweep.dir={literal(parent.folder)}")
            config.hydra.sweep.dir = str(parent.folder)
            OmegaConf.save(config, parent.folder / "multirun.yaml")
            parent.describe(cells, settings.summary)
            _record_refused(cells, parent, roster)
            launcher = make_launcher()
            if config.hydra.launcher._target_.endswith("BasicLauncher"):
                groups: Iterable[list[Cell]] = track([[cell] for cell in pending], "Running the cells")
            else:
                groups = batches(pending, config.hydra.sweeper.max_batch_size or len(cells))
            for group in groups:
                results += _launch(launcher, group, parent, command)
            parent.conclude(cells, command)
    return results
