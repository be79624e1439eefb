"""A sweep's cells (one job each), and the files through which the sweep and its jobs find each other."""

import json
import os
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field
from functools import lru_cache
from pathlib import Path

from bodhi_exp.app.config.overrides import values_of
from bodhi_exp.app.config.paths import shareable
from bodhi_exp.app.tracking.record import RunRecord
from bodhi_exp.app.tracking.tracker import Connection, Tracker
from bodhi_exp.core.files import read_json, write_text
from bodhi_exp.core.identity import digest

_ROSTER, _PLACES = ".roster.json", ".cells"


@dataclass(frozen=True)
class Cell:
    """One job of a sweep: one combination of the swept values.

    Args:
        varied: The settings that differ between cells.
        key: Starts with the key of its job. It is empty unless the cell was checked before the sweep began.
        settings_key: That job's too.
        subdir: Its `hydra.sweep.subdir`.
        failure: The exit status and message of a cell that cannot start.
    """

    number: int
    overrides: Sequence[str]
    varied: Mapping[str, str]
    key: str = ""
    settings_key: str = ""
    subdir: str = ""
    failure: tuple[int, str] | None = None

    @property
    def title(self) -> str:
        """The cell's number and varied settings, for the terminal."""
        return f"Cell {self.number} ({' '.join(f'{key}={value}' for key, value in self.varied.items())})"

    @property
    def name(self) -> str:
        """The name of its MLflow run: its varied settings, with file names and questions masked."""
        return " ".join(f"{key}={shareable(key, value)}" for key, value in self.varied.items()) or "run"

    @property
    def tag(self) -> str:
        """The identifier that tells its run from the sweep's other runs."""
        return self.key or digest(self.number, self.overrides)


@dataclass(frozen=True)
class Roster:
    """What a job needs to know of its sweep, in any process or on any host.

    Args:
        command: The id of the command that now runs the sweep.
        parent, parent_run: The ids of the sweep's record, and of its MLflow run if it has one.
        owner: The sweep's process.
        workers: How many jobs share that process's machine, or None on a cluster.
        cells: Those that were planned. Other sweepers' become known as they start.
        fixed: The settings that such a sweeper does not vary.
    """

    folder: Path
    command: str
    parent: str
    parent_run: str | None
    workdir: str
    origin: str
    owner: int
    workers: int | None = None
    fixed: Sequence[str] = ()
    cells: Sequence[Cell] = field(default=(), repr=False)

    def write(self) -> None:
        """Store the roster in the sweep's folder, where its jobs read it."""
        write_text(self.folder / _ROSTER, json.dumps(asdict(self) | {"folder": None}))

    @classmethod
    def read(cls, folder: Path) -> "Roster":
        """Return the roster that is stored in a sweep's folder."""
        return _parsed(folder, (folder / _ROSTER).read_bytes())

    def cell(self, overrides: Sequence[str], number: int) -> Cell:
        """Return the cell that has these overrides."""
        overrides = list(overrides)
        if planned := next((cell for cell in self.cells if cell.overrides == overrides), None):
            return planned
        return Cell(number, overrides, {k: v for k, v in values_of(overrides).items() if k not in self.fixed})

    def tracker(self, cell: Cell, folder: Path, connection: Connection) -> Tracker:
        """Note where a cell runs, and return a tracker for it."""
        place = {
            "cell": asdict(cell),
            "folder": os.path.relpath(folder, self.folder),
            "command": self.command,
        }
        write_text(self.folder / _PLACES / f"{cell.number}.json", json.dumps(place))
        tags = {"bodhi.cell": cell.tag}
        if self.parent_run:
            tags["mlflow.parentRunId"] = self.parent_run
        record = RunRecord(cell.name, tags, dict(cell.varied), parent=self.parent)
        return Tracker(record, folder, connection if self.parent_run else None)


@lru_cache(maxsize=1)
def _parsed(folder: Path, content: bytes) -> Roster:
    values = json.loads(content)
    return Roster(**values | {"folder": folder, "cells": [Cell(**cell) for cell in values["cells"]]})


@dataclass(frozen=True)
class Attempt:
    """A cell's latest start: where, by which command, and its record if that is still there."""

    cell: Cell
    folder: Path
    command: str
    record: RunRecord | None

    @property
    def has_ended(self) -> bool:
        """Whether its record says how it ended."""
        return bool(self.record and self.record.ended)


def attempts(sweep: Path, parent: str) -> dict[int, Attempt]:
    """Return what is known of each cell that a sweep has ever started, by its number."""
    found = {}
    for path in (sweep / _PLACES).glob("*.json"):
        place = read_json(path)
        cell, folder = Cell(**place["cell"]), (sweep / place["folder"]).resolve()
        record = RunRecord.read(folder)
        own = record and record.parent == parent and record.tags.get("bodhi.cell") == cell.tag
        found[cell.number] = Attempt(cell, folder, place["command"], record if own else None)
    return dict(sorted(found.items()))
