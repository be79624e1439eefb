"""`job.json`: all that is known of a run, in its own folder. MLflow gets a copy, now or later."""

import os
import socket
import time
import uuid
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Literal

import psutil

from bodhi_exp.core.errors import InputError
from bodhi_exp.core.manifest import Format

FILE, FORMAT = (
    "job.json",
    Format("bodhi-exp job", [lambda content: content | {"checksums": {}, "row_runs": []}]),
)

Status = Literal["RUNNING", "FINISHED", "FAILED", "KILLED"]


def process_mark(pid: int) -> str:
    """Return a process's id and start time, which tell it from a later process with the same id."""
    return f"{pid}:{psutil.Process(pid).create_time() - psutil.boot_time():.0f}"


def is_alive(mark: str) -> bool:
    """Tell whether the process with this mark still runs on this host."""
    try:
        pid, _, started = mark.partition(":")
        same = abs(int(process_mark(int(pid)).partition(":")[2]) - int(started)) <= 2
        return same and psutil.Process(int(pid)).status() != psutil.STATUS_ZOMBIE
    except (psutil.NoSuchProcess, ValueError):
        return False


def milliseconds() -> int:
    """Return the time in milliseconds since 1970, as MLflow stores it."""
    return int(time.time() * 1000)


@dataclass(frozen=True)
class Invocation:
    """How a run was asked for. `origin` is where the command was typed, and `environment` its `env_set`."""

    overrides: Sequence[str] = ()
    choices: Mapping[str, str] = field(default_factory=dict)
    origin: str = ""
    config_dir: str | None = None
    workdir: str | None = None
    config_name: str = "config"
    environment: Mapping[str, str] = field(default_factory=dict)


@dataclass
class RunRecord:
    """The content of a run's `job.json`: its command, status, metrics and files.

    Args:
        key: Equal for two runs only if they compute the same result.
        parent: The `id` of its sweep's record.
        series: Values by step, with None where one is undefined.
        files: What the run writes at the top of its folder, but for its checkpoints and adapters. A name is
            stored here before its file exists, so a kill leaves no file that is not known to be the run's.
        checksums: Those of its report, tables and figures.
        attachments: Those of them that go to MLflow.
        needs: What must still be in the folder for the run to count as finished.
        note: Its description in the dashboard, as Markdown. `RUN` stands for its `run_id`.
        run_id: Its MLflow run, once it has one.
        sent: How many steps of each series that run has.
        row_runs: The MLflow runs of a comparison's rows, in their order, once they have all been sent.
    """

    name: str
    tags: dict[str, str] = field(default_factory=dict)
    parameters: dict[str, str] = field(default_factory=dict)
    command: Invocation = field(default_factory=Invocation)
    key: str = ""
    parent: str | None = None
    id: str = field(default_factory=lambda: uuid.uuid4().hex)
    status: Status = "RUNNING"
    exit_status: int = 0
    started: int = field(default_factory=milliseconds)
    ended: int | None = None
    metrics: dict[str, float] = field(default_factory=dict)
    series: dict[str, list[float | None]] = field(default_factory=dict)
    files: list[str] = field(default_factory=list)
    checksums: dict[str, str] = field(default_factory=dict)
    attachments: list[str] = field(default_factory=list)
    needs: list[str] = field(default_factory=list)
    note: str = ""
    run_id: str | None = None
    sent: dict[str, int] = field(default_factory=dict)
    row_runs: list[str] = field(default_factory=list)

    @classmethod
    def read(cls, folder: Path) -> "RunRecord | None":
        """Return a folder's record, or None if it has none that can be read."""
        try:
            content = FORMAT.read(folder / FILE)
            values = {name: value for name, value in content.items() if name not in ("format", "version")}
            values["command"] = Invocation(**values["command"])
            return cls(**values)
        except (InputError, KeyError, TypeError):
            return None

    def write(self, folder: Path) -> None:
        """Store the record as `job.json` in a run's folder."""
        FORMAT.write(folder / FILE, vars(self) | {"command": asdict(self.command)})

    def begin(self) -> None:
        """Mark the run as running, and note this host and process as its owner."""
        self.status, self.ended = "RUNNING", None
        self.tags |= {"bodhi.host": socket.gethostname(), "bodhi.process": process_mark(os.getpid())}

    def end(self, status: Status, exit_status: int) -> None:
        """Mark the run as ended now, with its status and the command's exit status."""
        self.status, self.exit_status, self.ended = status, exit_status, milliseconds()

    @property
    def is_sweep(self) -> bool:
        """Whether this is the record of a whole sweep, and not of one run."""
        return self.tags.get("bodhi.kind") == "sweep"

    @property
    def is_running_elsewhere(self) -> bool:
        """Whether another process of this host is still at work on it."""
        mark, here = self.tags.get("bodhi.process", ""), self.tags.get("bodhi.host") == socket.gethostname()
        return self.status == "RUNNING" and here and not mark.startswith(f"{os.getpid()}:") and is_alive(mark)

    @property
    def has_died(self) -> bool:
        """Whether its process was one of this host's, and ended without recording how."""
        here = self.tags.get("bodhi.host") == socket.gethostname()
        return self.status == "RUNNING" and here and not is_alive(self.tags.get("bodhi.process", ""))

    def is_whole(self, folder: Path) -> bool:
        """Tell whether the run finished, and its results are still there."""
        return self.status == "FINISHED" and all((folder / name).exists() for name in self.needs)
