"""Recording a run as it goes: first in its folder, and then in MLflow, for as long as that answers."""

import math
import shlex
import threading
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import BrokenExecutor
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import cast

from bodhi_exp.app.command import CURRENT
from bodhi_exp.app.config.overrides import literal
from bodhi_exp.app.failures import INTERRUPTED, diagnose, is_preemption
from bodhi_exp.app.tracking.folder import claim
from bodhi_exp.app.tracking.helper import RemoteStore
from bodhi_exp.app.tracking.record import RunRecord
from bodhi_exp.app.tracking.store import Store, StoreError, tracking_uri
from bodhi_exp.core.files import write_text
from bodhi_exp.core.progress import warn


@dataclass
class Connection:
    """One command's way to MLflow. After a failure it stays closed, so that only one call waits in vain.

    Args:
        look: For a dry run, which changes nothing in the store.
    """

    workdir: Path
    look: bool = False
    lost: bool = False
    _store: Store | None = None

    def open(self) -> None:
        """Raise if the store's address is wrong. One that is only slow to answer is given up."""
        try:
            self._opened()
        except StoreError as error:
            if not error.timed_out:
                raise
            self._give_up(error)

    def _opened(self) -> Store:
        place = tracking_uri(self.workdir), self.workdir
        if self._store is None and (command := CURRENT.get(None)) and command.helper:
            with suppress(BrokenExecutor):
                self._store = cast(Store, RemoteStore(command.helper, *place, look=self.look))
        self._store = self._store or Store(*place, look=self.look)
        return self._store

    def _give_up(self, error: Exception) -> None:
        self.lost = True
        warn(f"MLflow does not answer ({StoreError.describe(error)}). Results are kept in their folders.")

    @contextmanager
    def store(self) -> Iterator[Store | None]:
        """Yield the store, or None once it is lost. No failure of it reaches the caller."""
        try:
            store = None if self.lost else self._opened()
        except Exception as error:
            store = None
            self._give_up(error)
        try:
            yield store
        except Exception as error:  # MLflow passes on its drivers' own errors
            self._give_up(error)

    def advise(self, folder: Path) -> None:
        """Say how to send what MLflow lacks, if it was lost."""
        if self.lost:
            places = shlex.join([f"task.folder={literal(folder)}", f"workdir={literal(self.workdir)}"])
            warn(f"To send this to MLflow later: bodhi-exp task=upload {places}")


@dataclass
class Tracker:
    """One run's record, its folder, and its copy in MLflow. With no connection, there is no copy."""

    record: RunRecord
    folder: Path
    connection: Connection | None
    _lock: threading.RLock = field(default_factory=threading.RLock)

    def claim(self, setting: str, writes: Sequence[str] = ()) -> RunRecord | None:
        """Take the folder, and return the record of the run that had it."""
        if (moved := claim(self.folder, setting, writes)) is None:
            return None
        earlier, place = moved
        earlier.tags["folder"] = str(place)
        earlier.write(place)
        if earlier.run_id and self.connection:
            with self.connection.store() as store:
                if store and store.status(earlier.run_id):
                    store.tag(earlier.run_id, {"folder": str(place)})
        return earlier

    def wrote(self, *names: str) -> None:
        """List files as the run's own, so that a later run in the folder may move them aside."""
        self.record.files = sorted({*self.record.files, *names})

    def save(self) -> None:
        """Write the record to the run's folder, without telling MLflow."""
        self.record.write(self.folder)

    def sync(self) -> None:
        """Save the record, and send MLflow what it lacks."""
        with self._lock:
            self.save()
            if self.connection:
                with self.connection.store() as store:
                    if store:
                        store.send(self.record, self.folder)
                self.save()

    def note(self, series: Mapping[str, Sequence[float]]) -> None:
        """Put curves into the record, with None for values that are not finite. Nothing is saved yet."""
        for name, values in series.items():
            key = name if "/" in name else f"series/{name}"  # the slash tells a curve from an overall figure
            self.record.series[key] = [float(value) if math.isfinite(value) else None for value in values]

    def log(self, series: Mapping[str, Sequence[float]]) -> None:
        """Record curves as far as they have come. Any thread may."""
        with self._lock:
            self.note(series)
            self.sync()

    def fail(self, status: int, message: str) -> None:
        """End the run as failed. The message may quote a question or a file, so it stays in the folder."""
        self.record.tags["error"] = f"Exit status {status}. The cause is in error.txt, in the run's folder."
        self.record.end("FAILED", status)
        self.wrote("error.txt")
        with suppress(OSError):  # a full disk must not hide the first error
            write_text(self.folder / "error.txt", message + "\n")
            self.sync()

    @contextmanager
    def running(self) -> Iterator[None]:
        """Start the run, and record how it ends if that is not as planned."""
        self.record.begin()
        self.record.tags["folder"] = str(self.folder)
        try:
            self.sync()
            yield
        except BaseException as error:
            if isinstance(error, KeyboardInterrupt) or is_preemption(error):
                self.record.end("KILLED", INTERRUPTED)
                self.sync()
            else:
                self.fail(*diagnose(error))
            raise
