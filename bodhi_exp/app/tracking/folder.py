"""Telling which files in a folder are an earlier run's. A file of the user's is never touched."""

import re
from collections.abc import Sequence
from pathlib import Path

from bodhi_exp.app.tracking.record import FILE, RunRecord
from bodhi_exp.core.errors import require
from bodhi_exp.reporting.folder import ROWS_FILE

RESERVED = (
    "metrics.json", ROWS_FILE, "config.yaml", "report.html", "summary.html", "error.txt", "sweep.json", FILE,
)  # fmt: skip
_SAME_MOMENT = 10  # seconds
_PAGE = rb"""(?s)<!DOCTYPE html>.*content="default-src 'none'; img-src data:;.*header\.good \{"""
_VERSIONED = rb'(?s)\{.*"format_version": \d'
# How our own files begin. A config of the user's may name a task too, but is not resolved.
_SIGNS = {
    "metrics.json": _VERSIONED,
    ROWS_FILE: rb'\{\s*"format": "bodhi-exp rows"',
    "sweep.json": _VERSIONED,
    "config.yaml": rb"(?s)(?!.*\$\{).*_target_: bodhi_exp\.(tasks|app)\.",
    "report.html": _PAGE,
    "summary.html": _PAGE,
}


def is_ours(path: Path) -> bool:
    """Tell by its content whether some release wrote a file that has a reserved name."""
    return path.name in _SIGNS and path.is_file() and bool(re.match(_SIGNS[path.name], path.read_bytes()))


def _unlisted(folder: Path, earlier: RunRecord | None) -> set[str]:
    """Return our files that no record lists: a saved result's, and those that earlier releases left.

    The first release kept no record, and the second listed its files only once it had written them all.
    """
    listed = earlier.files if earlier else ()
    found = {name for name in _SIGNS if name not in listed and is_ours(folder / name)}
    may_have_failed = earlier.status != "FINISHED" if earlier else bool(found)
    if may_have_failed:
        found.add("error.txt")
    if "report.html" in found:  # its tables and charts were written straight after it
        moment = (folder / "report.html").stat().st_mtime
        for suffix in ("csv", "png", "pdf", "svg", "md", "tex"):
            paths = [path for path in folder.glob(f"*.{suffix}") if path.is_file()]
            found |= {path.name for path in paths if 0 <= path.stat().st_mtime - moment < _SAME_MOMENT}
    return found


def is_free(folder: Path) -> bool:
    """Tell whether a result could be written here without moving or replacing anything."""
    return not any((folder / name).exists() for name in RESERVED)


def earlier_files(
    folder: Path, earlier: RunRecord | None, setting: str, writes: Sequence[str] = ()
) -> set[str]:
    """Return the names of the earlier result in a folder. Raise if a new one would replace any other file.

    Args:
        earlier: The folder's record.
        setting: The one that chose the folder, for an error message.
        writes: Further files that the run will write.
    """
    own = _unlisted(folder, earlier) | ({FILE, *earlier.files} if earlier else set())
    theirs = [name for name in (*RESERVED, *writes) if name not in own and (folder / name).exists()]
    problem = f"{folder} holds {', '.join(theirs)}, which bodhi-exp did not write and the run would replace"
    require(
        (not theirs, f"{problem}: choose another {setting}."),
        (
            not earlier or not earlier.is_running_elsewhere,
            f"A run is at work in {folder}: choose another {setting}.",
        ),
    )
    return own
