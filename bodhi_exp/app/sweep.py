"""A sweep: one MLflow parent, a child per cell, resumed where it stopped."""

import json
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout
from hydra._internal.callbacks import Callbacks
from hydra.core.plugins import Plugins
from hydra.types import HydraContext
from joblib import effective_n_jobs
from omegaconf import open_dict

from bodhi_exp.app.composer import Composer, key_of
from bodhi_exp.app.failures import CRASH, MISTAKE, SUCCESS, VIOLATION
from bodhi_exp.app.output import terminal
from bodhi_exp.app.plan import SweepPlan, plan_sweep
from bodhi_exp.app.runner import execute, recorded
from bodhi_exp.app.store import Store
from bodhi_exp.app.summary import MANIFEST, SWEEP, read_sweep, show_sweep, write_sweep
from bodhi_exp.app.workers import Cell, Worker, record_failure, run_cell
from bodhi_exp.core.errors import InputError
from bodhi_exp.core.progress import console, track


@dataclass(frozen=True)
class Finished:
    status: int
    parent: str | None = None


class _CellsFailedError(InputError):
    """Marks the parent run as failed."""


@contextmanager
def _alone(plan: SweepPlan) -> Iterator[None]:
    """Wait for any other process that is running the same sweep."""
    (folder := plan.job.workdir / "sweeps" / ".locks").mkdir(parents=True, exist_ok=True)
    lock = FileLock(folder / f"{plan.identity}.lock")
    try:
        lock.acquire(timeout=0)
    except Timeout:
        console.print("The same sweep is running in another process. Waiting for it.")
        lock.acquire()
    try:
        yield
    finally:
        lock.release()


def _resumable(store: Store, plan: SweepPlan) -> tuple[Any, list[Any]] | None:
    """Return the earlier sweep that this one continues, and its children.

    A complete sweep whose data or code has since changed is left as it is, and a new one begins.
    """
    keys = {cell.key for cell in plan.cells}
    for parent in store.search(f"tags.`bodhi.sweep` = '{plan.identity}'"):
        same = parent.data.tags["bodhi.content"] == plan.content
        if same or parent.info.status != "FINISHED":
            children = store.children(parent.info.run_id)
            if same or any(
                c.data.tags.get("bodhi.cell") in keys and c.info.status == "FINISHED" for c in children
            ):
                return parent, children
    return None


def _open_parent(store: Store, plan: SweepPlan, name: str) -> tuple[str, Path, set[str]]:
    """Return the parent run, the sweep's folder, and the keys of the cells that are already finished."""
    tags = {"bodhi.kind": "sweep", "bodhi.sweep": plan.identity, "bodhi.content": plan.content}
    if plan.job.settings.force or (earlier := _resumable(store, plan)) is None:
        varied = tuple(plan.cells[0].varied)
        shared = {
            k: v
            for k, v in plan.job.parameters().items()
            if k not in varied and k.partition(".")[0] not in varied
        }
        return store.start(name, {**tags, "folder": str(plan.new_folder)}, shared), plan.new_folder, set()
    parent, children = earlier
    keys, finished = {cell.key for cell in plan.cells}, set()
    for child in children:
        if child.info.status == "RUNNING":
            store.end(child.info.run_id, "KILLED")
        elif child.info.status == "FINISHED" and child.data.tags.get("bodhi.cell") in keys:
            finished.add(child.data.tags["bodhi.cell"])
        elif child.info.status == "FINISHED":
            store.log(child.info.run_id, tags={"superseded": "true"})
    folder = Path(parent.data.tags["folder"])
    folder = folder if folder.is_dir() else plan.new_folder
    store.reopen(parent.info.run_id, {**tags, "folder": str(folder), "error": ""})
    return parent.info.run_id, folder, finished


def _launch(
    composer: Composer, plan: SweepPlan, cells: Sequence[Cell], parent: str, folder: Path
) -> list[int]:
    launcher = plan.config.hydra.launcher
    if launcher._target_.endswith("BasicLauncher"):
        statuses = []
        for cell in track(cells, "Running the cells"):
            config = plan.configs[cell.number]
            statuses.append(
                run_cell(cell, plan.workspace.job(config, config.hydra), plan.workspace, parent, folder)
            )
        return statuses
    local = min(effective_n_jobs(launcher.n_jobs), len(cells)) if "n_jobs" in launcher else None
    with open_dict(plan.config):
        plan.config.hydra.sweep.dir = str(folder)
    worker = Worker(
        {cell.folder: cell for cell in cells},
        parent,
        folder,
        plan.job.workdir,
        plan.workspace.invocation,
        composer.config_dir,
        os.getpid(),
        local,
    )
    context = HydraContext(composer.hydra.config_loader, Callbacks(plan.config))
    jobs = [
        [
            *(o for o in cell.overrides if not key_of(o).startswith("hydra")),
            f"hydra.sweep.dir={json.dumps(str(folder), ensure_ascii=False)}",
            f"hydra.sweep.subdir={cell.folder}",
        ]
        for cell in cells
    ]
    plugin = Plugins.instance().instantiate_launcher(
        hydra_context=context, task_function=worker, config=plan.config
    )
    return [result.return_value for result in plugin.launch(jobs, initial_job_idx=0)]


def _dry_run(plan: SweepPlan) -> Finished:
    failures = [(cell, cell.failure) for cell in plan.cells if cell.failure]
    for cell, (_, message) in failures:
        console.print(f"{cell.name} would fail: {message}")
    outcome = execute(plan.job, plan.workspace, plan.new_folder, "", {})
    terminal().print(
        f"{len(plan.cells) - len(failures)} of {len(plan.cells)} cells are ready. The first:",
        *outcome.page.lead,
    )
    return Finished(MISTAKE if failures else SUCCESS)


def run_sweep(composer: Composer, overrides: Sequence[str], *, show: bool = True) -> Finished:
    plan = plan_sweep(composer, overrides)
    if plan.job.settings.dry_run:
        return _dry_run(plan)
    name = plan.job.choices.get("experiment") or f"sweep of {', '.join(plan.cells[0].varied) or 'one cell'}"
    store = plan.workspace.store(plan.job.workdir)
    with _alone(plan):
        parent, folder, finished = _open_parent(store, plan, name)
        statuses = [SUCCESS]
        try:
            with recorded(store, parent, folder):
                manifest = {
                    "summary": asdict(plan.job.settings.summary),
                    "cells": [{"key": cell.key, "varied": cell.varied} for cell in plan.cells],
                }
                SWEEP.write(folder / MANIFEST, manifest)
                store.attach(parent, [folder / MANIFEST])
                statuses += [
                    record_failure(cell, cell.failure, store, parent, folder)
                    for cell in plan.cells
                    if cell.failure
                ]
                pending = [cell for cell in plan.cells if not cell.failure and cell.key not in finished]
                console.print(f"{name}: {len(pending)} cells to run, {len(finished)} already finished.")
                statuses += _launch(composer, plan, pending, parent, folder) if pending else []
                sweep = read_sweep(store, parent)
                store.attach(parent, write_sweep(folder, sweep))
                statuses.append(VIOLATION if sweep.violations else SUCCESS)
                if show:
                    show_sweep(folder, sweep)
                if sweep.unfinished:
                    raise _CellsFailedError(f"{sweep.unfinished} of {len(plan.cells)} cells failed.")
                (folder / "error.txt").unlink(missing_ok=True)
        except _CellsFailedError as error:
            console.print(f"{error} Run the same command again to retry only those.")
            statuses.append(CRASH if max(statuses) < MISTAKE else MISTAKE)
    return Finished(max(statuses), parent)
