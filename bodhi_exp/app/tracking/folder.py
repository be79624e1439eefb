"""Taking a folder for a run. An earlier result is moved aside, and a file of the user's is never touched."""

from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from bodhi_exp.app.tracking import record
from bodhi_exp.app.tracking.record import RunRecord
from bodhi_exp.core.errors import InputError, require
from bodhi_exp.core.files import read_json, read_text, set_aside
from bodhi_exp.core.progress import console

RESERVED = (
    "metrics.json",
    "config.yaml",
    "report.html",
    "summary.html",
    "error.txt",
    "sweep.json",
    record.FILE,
)
_SAME_MOMENT = 10  # seconds


def _unlisted(folder: Path) -> set[str]:
    """Return the files of a result that has no record: the fixed ones, and the tables and charts made with them."""
    ours = False
    for name in ("metrics.json", "sweep.json"):
        with suppress(InputError, TypeError):
            ours |= "format_version" in read_json(folder / name)
    with suppress(InputError):
        ours |= (
            "_target_: bodhi_exp.tasks." in (text := read_text(folder / "config.yaml")) and "${" not in text
        )
    if not ours:
        return set()
    fixed = {name for name in RESERVED if name != record.FILE and (folder / name).is_file()}
    if "report.html" not in fixed:
        return fixed
    moment = (folder / "report.html").stat().st_mtime
    tables = [path for suffix in ("csv", "png", "md", "tex") for path in folder.glob(f"*.{suffix}")]
    return fixed | {path.name for path in tables if 0 <= path.stat().st_mtime - moment < _SAME_MOMENT}


def is_free(folder: Path) -> bool:
    """Tell whether a result could be written here without moving or replacing anything."""
    return not any((folder / name).exists() for name in RESERVED)


def claim(folder: Path, setting: str, writes: Sequence[str] = ()) -> tuple[RunRecord, Path] | None:
    """Make room for a result. Return the record of the one that was there, and where that is now.

    Args:
        setting: The one that chose the folder, for an error message.
        writes: Further files that the run will write.
    """
    earlier = RunRecord.read(folder)
    own = {record.FILE, *earlier.files} if earlier else _unlisted(folder)
    theirs = [name for name in (*RESERVED, *writes) if name not in own and (folder / name).exists()]
    problem = f"{folder} holds {', '.join(theirs)}, which bodhi-exp did not write and the run would replace"
    require(
        (not theirs, f"{problem}: choose another {setting}."),
        (
            not earlier or not earlier.is_running_elsewhere,
            f"A run is at work in {folder}: choose another {setting}.",
        ),
    )
    place = set_aside(folder, sorted(own), anew=True)
    if place and (place / "report.html").exists():
        console.print(f"The earlier result in this folder is now in {place}.")
    return (earlier, place) if earlier and place else None
