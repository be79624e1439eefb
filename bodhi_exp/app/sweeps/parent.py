"""A sweep's parent run, under any sweeper: finding one to resume, and summing it up."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout
from omegaconf import DictConfig

from bodhi_exp.app.command import Command
from bodhi_exp.app.config.job import is_grid
from bodhi_exp.app.config.schema import Summary
from bodhi_exp.app.failures import CRASH, SUCCESS
from bodhi_exp.app.runner import invocation
from bodhi_exp.app.summary import MANIFEST, SWEEP, sweep_in_folder
from bodhi_exp.app.sweeps.cells import Attempt, Cell, Roster, attempts
from bodhi_exp.app.sweeps.terminal import show_sweep
from bodhi_exp.app.sweeps.workers import DIED, Crew
from bodhi_exp.app.tracking.folder import earlier_files
from bodhi_exp.app.tracking.notes import sweep_note
from bodhi_exp.app.tracking.record import FILE, RunRecord
from bodhi_exp.app.tracking.tracker import Connection, Tracker
from bodhi_exp.core.files import WORKDIR_MARK, next_earlier, remove_partial_files, set_aside, write_text
from bodhi_exp.core.identity import digest
from bodhi_exp.core.progress import console
from bodhi_exp.reporting.folder import page_files, remove_written
from bodhi_exp.reporting.sweeps.page import sweep_page

SWEEPERS_FILES = ("multirun.yaml", "optimization_results.yaml")


def _index(workdir: Path, identity: str) -> Path:
    """The file that lists a command's sweeps. Folders inside the work directory are relative, so it can move."""
    return workdir / "sweeps" / ".index" / identity


def _listed(workdir: Path, identity: str) -> list[str]:
    index = _index(workdir, identity)
    return index.read_text("utf-8").splitlines() if index.is_file() else []


def _add_to_index(workdir: Path, identity: str, folder: Path) -> None:
    place = str(folder.relative_to(workdir) if folder.is_relative_to(workdir) else folder)
    others = [line for line in _listed(workdir, identity) if line != place]
    write_text(_index(workdir, identity), "\n".join([*others, place]) + "\n")


@contextmanager
def sweep_lock(workdir: Path, identity: str) -> Iterator[None]:
    """Hold a sweep's lock for a block, after waiting for any other process that runs the same sweep."""
    _index(workdir, identity).parent.mkdir(parents=True, exist_ok=True)
    (workdir / WORKDIR_MARK).touch()
    lock = FileLock(f"{_index(workdir, identity)}.lock")
    try:
        lock.acquire(timeout=0)
    except Timeout:
        console.print("The same sweep is running in another process. Waiting for it.")
        lock.acquire()
    try:
        remove_partial_files(_index(workdir, identity).parent.glob(f".{identity}.*"))
        yield
    finally:
        lock.release()


def content_of(cells: Sequence[Cell]) -> str:
    """Return a digest of the settings, data and code of all of a sweep's cells."""
    return digest([cell.key for cell in cells])


@dataclass
class Parent:
    """A sweep's own run, under which MLflow nests the runs of its cells.

    Args:
        resumed: Whether an earlier command began it.
        children: The statuses of its runs in MLflow, by id, as they were found.
    """

    tracker: Tracker
    connection: Connection
    resumed: bool = False
    children: dict[str, str] = field(default_factory=dict)

    @property
    def folder(self) -> Path:
        """The sweep's folder, which holds its summary and its cells' folders."""
        return self.tracker.folder

    @property
    def record(self) -> RunRecord:
        """The sweep's own `job.json`."""
        return self.tracker.record

    @classmethod
    def new(
        cls, folder: Path, connection: Connection, name: str, identity: str, parameters: Mapping[str, str]
    ) -> "Parent":
        """Return the parent of a sweep that starts afresh. Nothing is written until it is `running`."""
        record = RunRecord(name, {"bodhi.kind": "sweep", "bodhi.sweep": identity}, dict(parameters))
        return cls(Tracker(record, folder.resolve(), connection), connection)

    @classmethod
    def resumable(
        cls, connection: Connection, identity: str, cells: Sequence[Cell] | None
    ) -> "Parent | None":
        """Return the earlier sweep that this command continues. `cells` is None if they are not known yet.

        A complete sweep whose data or code has since changed is left as it is, and so is one deleted in MLflow.
        """
        for place in reversed(_listed(connection.workdir, identity)):
            folder = (connection.workdir / place).resolve()
            record = RunRecord.read(folder)
            if record is None or record.tags.get("bodhi.sweep") != identity:
                continue
            parent = cls(Tracker(record, folder, connection), connection, resumed=True)
            same = cells is not None and record.tags.get("bodhi.content") == content_of(cells)
            if same or (record.status != "FINISHED" and (cells is None or parent._whole(cells))):
                with connection.store() as store:
                    if store and record.run_id:
                        if store.status(record.run_id) == "DELETED":
                            continue
                        parent.children = store.child_statuses(record.run_id)
                if not connection.look:
                    remove_partial_files(folder.rglob(".*"))
                return parent
        return None

    def attempts(self) -> dict[int, Attempt]:
        """Return the latest start of each of this sweep's cells, by the cell's number."""
        return attempts(self.folder, self.record.id)

    def _whole(self, cells: Sequence[Cell]) -> dict[int, RunRecord]:
        """Return the records of the cells that finished with today's settings, data and code, by number."""
        keys, whole = {cell.number: cell.key for cell in cells}, {}
        for number, one in self.attempts().items():
            is_current = (
                one.record and one.cell.key == keys.get(number) and one.cell.key.startswith(one.record.key)
            )
            if is_current and one.record and one.record.is_whole(one.folder):
                whole[number] = one.record
        return whole

    def finished(self, cells: Sequence[Cell]) -> dict[int, RunRecord]:
        """Return the records of the cells that need not run again, by number."""
        whole = self._whole(cells) if self.resumed else {}
        return {
            n: record for n, record in whole.items() if self.children.get(record.run_id or "") != "DELETED"
        }

    def is_complete(self, finished: Mapping[int, RunRecord], cells: Sequence[Cell], options: Summary) -> bool:
        """Tell whether nothing is left to run, to send or to write."""
        sent = all(self.children.get(record.run_id or "") == "FINISHED" for record in finished.values())
        with self.connection.store() as store:
            run = self.record.run_id
            sent = sent and store is not None and run is not None and store.status(run) == "FINISHED"
        same = self.record.key == digest(asdict(options)) and self.record.is_whole(self.folder)
        return len(finished) == len(cells) and sent and same

    @contextmanager
    def running(self, config: DictConfig, command: Command, jobs: int, **roster: Any) -> Iterator[Roster]:
        """Start or reopen the parent run, and let the command's jobs know of it. At most `jobs` run at once."""
        record, workdir = self.record, self.connection.workdir
        by_sweeper = SWEEPERS_FILES[:1] if is_grid(config.hydra) else SWEEPERS_FILES
        if self.resumed:
            console.print(f"Resuming the sweep in {self.folder}.")
            self._remove_summary(by_sweeper)
            with self.connection.store() as store:
                if store and record.run_id and not store.status(record.run_id):
                    record.run_id = None
            record.tags["error"] = ""
        else:
            self.tracker.claim("hydra.sweep.dir", by_sweeper)
            _add_to_index(workdir, record.tags["bodhi.sweep"], self.folder)
        record.command = replace(
            invocation(config.hydra, command.config_dir, workdir), overrides=list(command.overrides)
        )
        command.sweep_folder, crew = self.folder, Crew.of(self.folder, config.hydra, jobs)
        with self.tracker.running():
            self.tracker.will_write(MANIFEST, *by_sweeper)
            known = Roster(
                self.folder, command.id, record.id, None if self.connection.lost else record.run_id, str(workdir),
                crew.origin, crew.owner, crew.workers, **roster,
            )  # fmt: skip
            known.write()
            yield known

    def _remove_summary(self, by_sweeper: Sequence[str]) -> None:
        """Clear the way for a new summary. A file that may not be as we wrote it is moved aside, not deleted."""
        record, folder = self.record, self.folder
        names = earlier_files(folder, record, "hydra.sweep.dir with force=true", by_sweeper)
        remove_written(folder, record.checksums)
        for name in {"error.txt", *by_sweeper} & set(record.files):
            (folder / name).unlink(missing_ok=True)
        set_aside(folder, sorted(names - {FILE, MANIFEST}), next_earlier(folder))
        record.files, record.checksums, record.attachments = [MANIFEST], {}, []

    def describe(self, cells: Sequence[Cell], options: Summary) -> None:
        """Write the manifest, from which MLflow's runs alone give the summary."""
        listed = [{"key": cell.tag, "varied": cell.varied} for cell in cells]
        SWEEP.write(self.folder / MANIFEST, {"summary": asdict(options), "cells": listed})
        self.record.key = digest(asdict(options))
        with self.connection.store() as store:
            if store and self.record.run_id:
                store.attach(self.record.run_id, self.folder / MANIFEST)

    def _settle(self, cells: Sequence[Cell], command: Command) -> list[RunRecord | None]:
        """Record the cells whose process died, send MLflow what it lacks, and return every cell's record."""
        found, records = self.attempts(), list[RunRecord | None]()
        for cell in cells:
            one = found.get(cell.number)
            record = one.record if one and one.cell.tag == cell.tag else None
            if one and record and record.status in ("RUNNING", "KILLED") and one.command == command.id:
                console.print(f"{cell.title} failed: {DIED}")
                Tracker(record, one.folder, self.connection if record.run_id else None).fail(CRASH, DIED)
            records.append(record)
        with self.connection.store() as store:
            if store and (parent := self.record.run_id):
                statuses = store.child_statuses(parent)
                for cell, record in zip(cells, records, strict=True):
                    if record and record.status != "RUNNING":
                        record.tags["mlflow.parentRunId"] = parent
                        store.catch_up(
                            record, found[cell.number].folder, statuses.pop(record.run_id or "", None)
                        )
                for run, status in statuses.items():
                    if status == "RUNNING":
                        store.mark_killed(run)
                    store.supersede(run, itself=status == "FINISHED")
        return records

    def conclude(self, cells: Sequence[Cell], command: Command) -> None:
        """Write the summary, end the parent run, and give the command the worst of its cells' statuses."""
        records = self._settle(cells, command)
        sweep = sweep_in_folder(self.folder)
        page = sweep_page(sweep, self.folder)
        written = self.tracker.write(page_files(page))
        self.record.note = sweep_note(page, written)
        self.record.attachments = [MANIFEST, *(name for name, shareable in written.items() if shareable)]
        self.record.needs = [MANIFEST, *written]
        ended = [record.exit_status if record and record.ended else CRASH for record in records]
        command.status = max([SUCCESS, *(min(status, CRASH) for status in ended)])
        if not command.quiet:
            show_sweep(self.folder, sweep)
        if sweep.unfinished:
            message = f"{sweep.unfinished} of {len(cells)} cells failed."
            console.print(f"{message} Run the same command again to retry only those.")
            self.tracker.fail(command.status, message)
        else:
            self.record.end("FINISHED", command.status)
            self.tracker.sync()
        self.connection.advise(self.folder)
