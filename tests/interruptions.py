"""Stops some work at each of its writes to a folder. Python's audit events and SQLAlchemy's commits find them."""

import errno
import os
import re
import shutil
import sys
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from unittest import mock

from sqlalchemy import Engine, event

from bodhi_exp.app.tracking import record

_CHANGES = {"open", "os.mkdir", "os.rename", "os.remove", "os.rmdir", "os.truncate", "os.link", "os.symlink"}
_NEED_SPACE = {"open", "os.mkdir", "commit"}
_PASSING = re.compile(r"\.partial$|\.lock$|-journal$|^\.artifact\.uploading")
_watchers, _engines = [], set()


def _notify(kind, path):
    if _watchers and Path(path).is_relative_to(_watchers[0][0]):
        watcher = _watchers.pop()  # it does not hear its own writes
        try:
            watcher[1](kind, Path(path))
        finally:
            _watchers.append(watcher)


def _audit(kind, arguments):
    if _watchers and kind in _CHANGES and not isinstance(arguments[0], int):
        path = os.fsdecode(arguments[0])
        reads = kind == "open" and not arguments[2] & (os.O_WRONLY | os.O_RDWR)
        idle = (kind == "os.mkdir" and Path(path).exists()) or (
            kind == "os.remove" and not Path(path).exists()
        )
        if not reads and not idle:
            _notify(kind, path)


sys.addaudithook(_audit)
event.listen(Engine, "commit", lambda connection: _notify("commit", connection.engine.url.database))
event.listen(Engine, "engine_connect", lambda connection: _engines.add(connection.engine))


@contextmanager
def _watched(folder, watch):
    """Call `watch` before each write. What is recorded meanwhile names a process that has since died."""
    _watchers.append((folder, watch))
    try:
        with mock.patch.object(record, "process_mark", lambda pid: f"{pid}:-100"):
            yield
    finally:
        _watchers.clear()


def snapshot(folder):
    """Return each file's content, and None for each subfolder."""
    return {path: path.read_bytes() if path.is_file() else None for path in sorted(folder.rglob("*"))}


def restore(folder, state):
    while _engines:
        _engines.pop().dispose()  # their connections are to the files that go
    shutil.rmtree(folder)
    folder.mkdir()
    for path, content in state.items():
        if content is None:
            path.mkdir()
        else:
            path.write_bytes(content)


@dataclass
class Stop:
    """The moment before the write with this number, and the folder as a kill then leaves it."""

    number: int
    name: str
    state: dict


def _lasting(state):
    """Temporary files, locks, journals and empty folders do not tell one moment from the next."""
    return {p: content for p, content in state.items() if content is not None and not _PASSING.search(p.name)}


def stops_of(folder, work):
    """Do the work, and return a stop for each state that it goes through. A file that is being written is torn."""
    stops, count, opened = [], 0, None

    def keep(name, state):
        if stops and _lasting(stops[-1].state) == _lasting(state):
            if any(path.name.endswith(".partial") for path in stops[-1].state.keys() - state.keys()):
                return  # it has more to clear away
            stops.pop()
        stops.append(Stop(count, name, state))

    def watch(kind, path):
        nonlocal count, opened
        state, name = snapshot(folder), f"{count}: {kind} {path.relative_to(folder)}"
        if content := state.get(opened):
            keep(f"{name}, with {opened.name} torn", state | {opened: content[: len(content) // 2]})
        if not content or not opened.name.endswith(".partial"):
            keep(name, state)
        count, opened = count + 1, path if kind == "open" else None

    with _watched(folder, watch):
        work()
    return stops


def interrupt(folder, work, number, how):
    """Do the work until the write with this number, where Ctrl-C is pressed or the disk becomes full."""
    count = 0

    def watch(kind, path):
        nonlocal count
        count += 1
        if how == "Ctrl-C" and count == number + 1:
            raise KeyboardInterrupt
        if how == "full disk" and count > number and kind in _NEED_SPACE:
            raise OSError(errno.ENOSPC, "No space left on device", str(path))

    with _watched(folder, watch), suppress(KeyboardInterrupt):
        return work()
