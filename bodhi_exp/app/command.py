"""What one command line asked for, and how it ended."""

import uuid
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from bodhi_exp.app.failures import SUCCESS, JobError


@dataclass
class Command:
    """One run or one sweep. A launcher's workers each get a copy.

    Args:
        again: Run a sweep anew if it has finished.
        quiet: Print no summary of a sweep.
        sweep_folder: Set when a sweep starts. A job of a command that has one is a cell of that sweep.
        error: Why a single run failed.
    """

    overrides: Sequence[str]
    config_dir: Path | None = None
    config_name: str = "config"
    again: bool = False
    quiet: bool = False
    id: str = field(init=False, default_factory=lambda: uuid.uuid4().hex)
    sweep_folder: Path | None = None
    status: int = SUCCESS
    error: JobError | None = None
