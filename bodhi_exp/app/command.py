"""What one command line asked for, and how it ended."""

import uuid
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from hydra.core.utils import JobStatus
from hydra.experimental.callback import Callback
from omegaconf import DictConfig

from bodhi_exp.app.failures import SUCCESS, JobError


@dataclass
class Command:
    """One run or one sweep. A launcher's workers each get a copy.

    Args:
        again: Run a sweep anew if it has finished.
        quiet: Print no summary of a sweep.
        config: Set when a single run starts: its whole config, from which a launcher's jobs are composed.
        sweep_folder: Set when a sweep starts. A job of a command that has one is a cell of that sweep.
        error: Why a single run failed.
    """

    overrides: Sequence[str]
    config_dir: Path | None = None
    config_name: str = "config"
    again: bool = False
    quiet: bool = False
    id: str = field(init=False, default_factory=lambda: uuid.uuid4().hex)
    config: DictConfig | None = None
    sweep_folder: Path | None = None
    status: int = SUCCESS
    error: JobError | None = None


class Hooks(Callback):
    """Keeps Hydra from adding a line of its own to a single run's error. It ends after a user's callbacks."""

    def on_run_end(self, config: Any, **kwargs: Any) -> None:
        """Clear the job's failure, which its `Command` has kept."""
        kwargs["job_return"].status = JobStatus.COMPLETED
