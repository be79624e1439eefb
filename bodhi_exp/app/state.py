"""What one command line asked for, and how far it has come."""

import uuid
from collections.abc import Iterator, Sequence
from concurrent.futures import Executor
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from pathlib import Path

from bodhi_exp.app.failures import SUCCESS
from bodhi_exp.core.torchrun import torchrun_rank


class Stop(BaseException):
    """Ends the command with its `error`, if any. Hydra would turn a callback's Exception into a warning."""


@dataclass
class Command:
    """What one command line asked for, and how far it has come.

    Args:
        quiet: Print no summary of a sweep.
        again: Run a sweep anew if it has finished.
        owns_process: It is this process's only work, so it may start a `helper` for MLflow.
        started: Whether Hydra has composed the config.
        folder: A sweep's, once it has one.
        exits: What lasts until Hydra returns.
    """

    overrides: Sequence[str]
    config_dir: Path | None = None
    quiet: bool = False
    again: bool = False
    owns_process: bool = False
    helper: Executor | None = None
    id: str = field(default_factory=lambda: uuid.uuid4().hex)
    started: bool = False
    status: int = SUCCESS
    error: BaseException | None = None
    folder: Path | None = None
    exits: ExitStack = field(default_factory=ExitStack)

    def prepare_to_track(self) -> None:
        """Start the process that loads MLflow, if this command may have one."""
        if self.owns_process and not torchrun_rank():
            from bodhi_exp.app.tracking.helper import start_helper

            self.helper = start_helper()
            self.exits.callback(self.helper.shutdown)  # without the wait, Python's own at exit races with it

    @contextmanager
    def active(self) -> Iterator[None]:
        """Make this the `CURRENT` command for a block, and run its `exits` afterwards."""
        token = CURRENT.set(self)
        try:
            with self.exits:
                yield
        finally:
            CURRENT.reset(token)


CURRENT: ContextVar[Command] = ContextVar("command")
