"""Recording a run as it goes: first in its folder, and then in MLflow, for as long as that answers."""

import math
import shlex
import threading
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Self

import yaml

from bodhi_exp.app.config.overrides import literal
from bodhi_exp.app.failures import INTERRUPTED, diagnose, is_preemption
from bodhi_exp.app.tracking.folder import earlier_files
from bodhi_exp.app.tracking.record import RunRecord
from bodhi_exp.app.tracking.store import Store, StoreError, local_uri, tracking_uri
from bodhi_exp.core.files import finish_moves, next_earlier, remove_partial_files, set_aside, write_text
from bodhi_exp.core.progress import console, warn
from bodhi_exp.reporting.folder import ResultFile, checksums_of, write_files

STATE = ("checkpoint", "recording", "adapter", "members.json")  # what training leaves, and may resume from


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

    def open(self) -> Self:
        """Raise if the store's address is wrong. One that is only slow to answer is given up."""
        uri = tracking_uri(self.workdir)
        is_absent = uri == local_uri(self.workdir) and not (self.workdir / "mlflow.db").exists()
        if self._store or self.lost or (self.look and is_absent):
            return self
        try:
            self._store = Store(uri, self.workdir, look=self.look)
        except StoreError as error:
            if not error.timed_out:
                raise
            self._give_up(error)
        return self

    def _give_up(self, error: Exception) -> None:
        self.lost = True
        warn(f"MLflow does not answer ({StoreError.describe(error)}). Results are kept in their folders.")

    @contextmanager
    def store(self) -> Iterator[Store | None]:
        """Yield the store, or None once it is lost. No failure of it reaches the caller."""
        try:
            self.open()
        except Exception as error:
            self._give_up(error)
        try:
            yield None if self.lost else self._store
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

    def claim(self, setting: str, writes: Sequence[str] = ()) -> None:
        """Take the folder, and move any earlier result in it aside. `earlier_files` explains the arguments."""
        folder = self.folder
        finish_moves(folder)
        earlier = RunRecord.read(folder)
        names, place = earlier_files(folder, earlier, setting, writes), next_earlier(folder)
        remove_partial_files(folder.glob(".*"))
        if earlier:
            if self.record.key and earlier.key not in ("", self.record.key):
                names |= set(STATE)  # a cell never resumes from other data or code
            self._send_off(earlier, place)
        set_aside(folder, sorted(names), place)
        if (place / "metrics.json").exists():
            console.print(f"The earlier result in this folder is now in {place}.")

    def _send_off(self, earlier: RunRecord, place: Path) -> None:
        """Tell an earlier run's record and MLflow where it is about to go, so that no kill can come between."""
        if earlier.status == "RUNNING":
            earlier.end("KILLED", INTERRUPTED)
        earlier.tags["folder"] = str(place)
        earlier.write(self.folder)
        if earlier.run_id and self.connection:
            with self.connection.store() as store:
                if store and store.status(earlier.run_id):
                    store.tag(earlier.run_id, {"folder": str(place)})
                    store.catch_up(earlier, self.folder)

    def will_write(self, *names: str) -> None:
        """Store names as the run's own, before their files exist. A later run may move those aside."""
        with self._lock:
            self.record.files = sorted({*self.record.files, *names})
            self.save()

    def write_config(self, config: Mapping[str, Any]) -> None:
        """Write the run's resolved settings to config.yaml."""
        self.will_write("config.yaml")
        write_text(self.folder / "config.yaml", yaml.safe_dump(config, sort_keys=False, allow_unicode=True))

    def write(self, files: Sequence[ResultFile]) -> dict[str, bool]:
        """Write a result's files, and return whether each is safe to share. One whose name is taken gets another."""
        named: dict[str, ResultFile] = {}
        for file in files:
            name, number = file.name, 0
            while name in named or (self.folder / name).exists():
                number += 1
                name = Path(file.name).with_stem(f"{Path(file.name).stem}-{number}").name
            if number:
                warn(
                    f"{self.folder / file.name} is not this run's, and is left as it is. The run's own is {name}."
                )
            named[name] = replace(file, name=name)
        self.record.checksums = checksums_of(named.values())
        self.will_write(*named)
        write_files(self.folder, named.values())
        return {name: file.shareable for name, file in named.items()}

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
        with suppress(OSError):  # a full disk must not hide the first error
            self.will_write("error.txt")
            write_text(self.folder / "error.txt", message + "\n")
            self.sync()

    def fail_to_start(self, status: int, message: str) -> None:
        """Record a cell that failed before it had claimed its folder."""
        self.claim("hydra.sweep.dir")
        self.record.tags["folder"] = str(self.folder)
        self.fail(status, message)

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
                with suppress(OSError):
                    self.sync()
            else:
                self.fail(*diagnose(error))
            raise
