"""One run's independent pieces of work, such as a comparison's rows, as the jobs of a Hydra launcher."""

import copy
import sys
from collections.abc import Sequence
from concurrent.futures import BrokenExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from hydra._internal.callbacks import Callbacks
from hydra.core.global_hydra import GlobalHydra
from hydra.core.hydra_config import HydraConfig
from hydra.core.plugins import Plugins
from hydra.core.utils import JobStatus
from hydra.types import HydraContext
from omegaconf import DictConfig, OmegaConf

from bodhi_exp.app.command import Command
from bodhi_exp.app.config.job import build_job
from bodhi_exp.app.config.overrides import literal
from bodhi_exp.app.failures import CRASH, JobError, diagnose, is_preemption
from bodhi_exp.app.runner import workspace_of
from bodhi_exp.app.sweeps.workers import DIED, Crew, outliving_submitit_jobs
from bodhi_exp.core.errors import InputError
from bodhi_exp.tasks.base import Context, Work


@dataclass(frozen=True)
class _Jobs:
    """What a launcher calls. A worker builds the task from its config, as a user's components may not be portable.

    Args:
        folder: The run's own.
        keys: The run's `settings_key` and its `key`.
        method: The name of the task's method that does the work.
    """

    command: Command
    crew: Crew
    folder: Path
    keys: tuple[str, str]
    method: str
    items: Sequence[Any]

    def __call__(self, config: DictConfig) -> Any:
        self.crew.settle_in(self.command.config_dir, config.device)
        workspace = workspace_of(self.command.id)
        try:
            job = build_job(config, workspace.built, judge=False)
            if job.settings_key == self.keys[0] and job.key != self.keys[1]:
                advice = "Run it again, and seed any weights that are random"
                raise InputError(f"A job's data, weights or code differ from its run's. {advice}.")
            work = getattr(job.task, self.method)
            return work(workspace.context(job, self.folder), self.items[HydraConfig.get().job.num])
        except (Exception, SystemExit) as error:
            if is_preemption(error):
                raise
            return JobError(*diagnose(error))


@dataclass(frozen=True)
class Launched:
    """A `Context.launch` that gives each item a job of its own, under the command's launcher."""

    command: Command
    workdir: Path
    keys: tuple[str, str]

    @property
    def folder(self) -> Path:
        """Holds the launcher's logs and the workers' locks, until the run has succeeded."""
        return self.workdir / "launched" / self.command.id

    def _launcher(self, jobs: _Jobs) -> Any:
        """Return the launcher, with a folder that is no sweep's."""
        config: Any = copy.deepcopy(self.command.config)
        OmegaConf.set_readonly(config.hydra, False)
        config.hydra.sweep.dir = str(jobs.crew.folder)
        config.hydra.overrides.hydra.append(f"hydra.sweep.dir={literal(jobs.crew.folder)}")
        hydra = HydraContext(GlobalHydra.instance().config_loader(), Callbacks())
        return Plugins.instance().instantiate_launcher(hydra, jobs, config)

    def __call__(self, work: Work[Any, Any], context: Context, items: Sequence[Any]) -> list[Any]:
        if not items:
            return []
        config, folder = self.command.config, self.folder
        assert config
        # Alike for every launch, so that a worker keeps its GPU.
        crew = Crew.of(folder, config.hydra, sys.maxsize)
        jobs = _Jobs(self.command, crew, context.folder, self.keys, work.__name__, items)
        own = HydraConfig.instance().cfg
        try:
            with outliving_submitit_jobs():
                ended = self._launcher(jobs).launch([list(config.hydra.overrides.task)] * len(items), 0)
        except BrokenExecutor:
            raise JobError(CRASH, f"A job failed. {DIED}") from None
        finally:
            HydraConfig.instance().cfg = own
        for job in ended:
            if job.status != JobStatus.COMPLETED:
                raise JobError(CRASH, f"A job failed. {DIED} Any logs are in {folder}.")
            if isinstance(job.return_value, JobError):
                raise job.return_value
        return [job.return_value for job in ended]
