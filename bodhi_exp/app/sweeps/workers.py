"""A launcher's worker processes: their share of the machine, and their end."""

import os
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache, lru_cache
from pathlib import Path
from typing import Any

import psutil
import torch
from filelock import FileLock, Timeout
from hydra.core.utils import JobReturn, JobStatus
from joblib import effective_n_jobs

from bodhi_exp.app.config.sources import allow_imports
from bodhi_exp.app.failures import CRASH, JobError
from bodhi_exp.core.devices import take_gpus

DIED = "Its process ended without a result. It may have been killed for lack of memory or of time."


@cache
def _die_with(owner: int) -> None:
    """A worker that outlived a killed sweep would finish a cell that the resumed sweep runs too."""

    def watch() -> None:
        while os.getppid() == owner:
            time.sleep(0.2)
        os._exit(1)

    threading.Thread(target=watch, daemon=True).start()


@lru_cache(maxsize=1)
def _take_share(folder: Path, workers: int) -> tuple[int, FileLock | None]:
    """Give this worker its share of the threads, and return the first free slot with its lock."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else psutil.cpu_count() or 1
    torch.set_num_threads(max(1, cores // workers))
    for slot in range(workers):
        lock = FileLock(folder / f".worker{slot}.lock", timeout=0)
        try:
            lock.acquire()
        except Timeout:
            continue
        return slot, lock  # held for as long as it is cached
    return 0, None


def _gpus_of(slot: int, workers: int, device: str) -> range:
    """With fewer GPUs than workers, each has one. With more, each has several, for the parties of its run."""
    gpus = torch.cuda.device_count() if device in ("auto", "cuda") else 0
    return range(slot % max(gpus, 1), gpus, workers)


@dataclass(frozen=True)
class Crew:
    """The workers that one launch starts.

    Args:
        folder: Where they take their locks.
        origin: The folder in which the command was typed.
        owner: The launching process.
        workers: How many share that process's machine, or None on a cluster.
    """

    folder: Path
    origin: str
    owner: int
    workers: int | None

    @classmethod
    def of(cls, folder: Path, hydra: Any, jobs: int) -> "Crew":
        """Return the crew that a config's `hydra` node gives this process, for so many jobs."""
        launcher = hydra.launcher
        workers = min(effective_n_jobs(launcher.n_jobs), jobs) if "n_jobs" in launcher else None
        return cls(folder, hydra.runtime.cwd, os.getpid(), workers)

    def settle_in(self, config_dir: Path | None, device: str) -> None:
        """Make this process ready for a job, which has this `device` setting."""
        allow_imports(self.origin, config_dir)
        if self.workers and os.getppid() == self.owner:
            _die_with(self.owner)
            slot, _ = _take_share(self.folder, self.workers)
            take_gpus(_gpus_of(slot, self.workers, device))


@contextmanager
def outliving_submitit_jobs() -> Iterator[None]:
    """Make a submitit job that died count as a failed cell, for the length of a block.

    The launcher would otherwise raise, and abandon the jobs that still run.
    """
    from submitit.core.core import Job
    from submitit.core.utils import UncompletedJobError

    results = Job.results

    def or_failure(job: Any) -> Any:
        try:
            return results(job)
        except UncompletedJobError:
            return [JobReturn(status=JobStatus.FAILED, _return_value=JobError(CRASH, DIED))]

    setattr(Job, "results", or_failure)  # noqa: B010
    try:
        yield
    finally:
        setattr(Job, "results", results)  # noqa: B010
