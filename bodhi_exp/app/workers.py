"""The cells of a sweep, as any launcher's workers run them."""

import os
import shutil
import threading
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cache, lru_cache
from pathlib import Path
from typing import Any

import psutil
import torch
from filelock import FileLock, Timeout
from hydra.core.hydra_config import HydraConfig
from omegaconf import DictConfig

from bodhi_exp.app.composer import allow_local_imports
from bodhi_exp.app.failures import SUCCESS, VIOLATION, diagnose
from bodhi_exp.app.job import Job
from bodhi_exp.app.runner import Workspace, execute
from bodhi_exp.app.store import Store
from bodhi_exp.core.errors import require
from bodhi_exp.core.files import write_text
from bodhi_exp.core.progress import console


@dataclass(frozen=True)
class Cell:
    """
    Args:
        varied: The settings that differ between cells.
        key: Equal for two cells only if they would compute the same result.
        failure: The exit status and message of a cell that cannot start.
    """

    number: int
    overrides: Sequence[str]
    varied: Mapping[str, str]
    key: str
    failure: tuple[int, str] | None = None

    @property
    def name(self) -> str:
        return " ".join(f"{key}={value}" for key, value in self.varied.items()) or "run"

    @property
    def folder(self) -> str:
        return f"cell{self.number:03}"

    def tags(self, parent: str) -> dict[str, str]:
        return {"mlflow.parentRunId": parent, "bodhi.cell": self.key}


def _announce(cell: Cell, message: str) -> None:
    console.print(f"{cell.folder} ({cell.name}) failed: {message}")


def record_failure(cell: Cell, failure: tuple[int, str], store: Store, parent: str, folder: Path) -> int:
    """Record a cell that could not start, and return its exit status."""
    status, message = failure
    store.end(store.start(cell.name, {**cell.tags(parent), "error": message[-2000:]}, cell.varied), "FAILED")
    write_text(folder / cell.folder / "error.txt", message + "\n")
    _announce(cell, message)
    return status


def _drop_stale_state(folder: Path, key: str) -> None:
    """A task resumes from its folder, but must not from what other data or code left in a cell's."""
    mark = folder / ".cell"
    if mark.is_file() and mark.read_text() != key:
        for name in ("checkpoint", "recording", "adapter"):
            shutil.rmtree(folder / name, ignore_errors=True)
    write_text(mark, key)


def run_cell(cell: Cell, job: Job, workspace: Workspace, parent: str, folder: Path) -> int:
    """Run a cell and return its exit status. Only an interruption stops the sweep."""
    try:
        _drop_stale_state(folder / cell.folder, cell.key)
        outcome = execute(job, workspace, folder / cell.folder, cell.name, cell.tags(parent))
    except (Exception, SystemExit) as error:
        status, message = diagnose(error)
        _announce(cell, message)
        return status
    return VIOLATION if outcome.violation else SUCCESS


@lru_cache(maxsize=1)
def _workspace(invocation: str) -> Workspace:
    return Workspace(invocation)


@cache
def _die_with(owner: int) -> None:
    """A worker that outlived a killed sweep would finish a cell that the resumed sweep runs too."""

    def watch() -> None:
        while os.getppid() == owner:
            time.sleep(0.2)
        os._exit(1)

    threading.Thread(target=watch, daemon=True).start()


@lru_cache(maxsize=1)
def _take_share(folder: Path, workers: int) -> FileLock | None:
    """Give this worker its share of the threads, and the GPU of the first free slot."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else psutil.cpu_count() or 1
    torch.set_num_threads(max(1, cores // workers))
    for slot in range(workers):
        lock = FileLock(folder / f".worker{slot}.lock", timeout=0)
        try:
            lock.acquire()
        except Timeout:
            continue
        if gpus := torch.cuda.device_count():
            torch.cuda.set_device(slot % gpus)
        return lock  # held for as long as it is cached
    return None


@dataclass(frozen=True)
class Worker:
    """What a launcher calls with each cell's config, in another process or on another host.

    Args:
        owner: The sweep's process.
        local_workers: How many workers share this machine, or None on a cluster.
    """

    cells: Mapping[str, Cell]
    parent: str
    folder: Path
    workdir: Path
    invocation: str
    config_dir: Path | None
    owner: int
    local_workers: int | None

    def __call__(self, config: DictConfig) -> int:
        hydra: Any = HydraConfig.get()
        cell, workspace = self.cells[hydra.sweep.subdir], _workspace(self.invocation)
        allow_local_imports(self.config_dir)
        if self.local_workers and os.getppid() == self.owner:
            _die_with(self.owner)
            _take_share(self.folder, self.local_workers)
        try:
            job = workspace.job(config, hydra)
            unchanged = cell.key.startswith(job.key)
            require((unchanged, "The data, weights or code changed after the sweep began: run it again."))
        except Exception as error:
            return record_failure(
                cell, diagnose(error), workspace.store(self.workdir), self.parent, self.folder
            )
        return run_cell(cell, job, workspace, self.parent, self.folder)
