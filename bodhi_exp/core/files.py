"""Reading text however it was saved, and writing files whole or not at all."""

import json
import os
import re
import uuid
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from bodhi_exp.core.errors import InputError
from bodhi_exp.core.progress import warn_once

WORKDIR_MARK = ".bodhi-workdir"
# What `atomic` names a file until it is whole. SQLite keeps a journal beside it.
_PARTIAL = re.compile(r"\..+\.[0-9a-f]{32}\.partial(-journal)?")
_MOVES = ".bodhi-move-*.json"
# Plain ASCII, such as a COCO mask, can happen to be valid in these two.
_DETECTION: dict[str, Any] = {"compat_names": False, "exclude_encodings": ("utf-7", "hz")}


@contextmanager
def atomic(path: Path) -> Iterator[Path]:
    """Yield a temporary path that replaces `path` only if the block succeeds."""
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary = path.with_name(f".{path.name}.{uuid.uuid4().hex}.partial")
    try:
        yield temporary
        temporary.replace(path)
    finally:
        temporary.unlink(missing_ok=True)


def remove_partial_files(paths: Iterable[Path]) -> None:
    """Delete those of the paths that a killed `atomic` left. No process may still be writing them."""
    for path in list(paths):
        if _PARTIAL.fullmatch(path.name):
            path.unlink(missing_ok=True)


def write_text(path: Path, text: str) -> None:
    """Write a UTF-8 file whole or not at all, and make its folder if need be."""
    with atomic(path) as temporary:
        temporary.write_text(text, encoding="utf-8", errors="backslashreplace", newline="")


def write_bytes(path: Path, content: bytes) -> None:
    """Write a file whole or not at all. A failure is an `InputError` that names the file."""
    try:
        with atomic(path) as temporary:
            temporary.write_bytes(content)
    except OSError as error:
        raise InputError(
            f"Cannot write {path}: {error.strerror}. Check the disk's space and rights."
        ) from None


def _earlier(folder: Path) -> list[Path]:
    places = [path for path in (folder / "earlier").glob("*") if path.name.isdecimal()]
    return sorted(places, key=lambda path: int(path.name))


def next_earlier(folder: Path) -> Path:
    """Return the `earlier/N` in a folder that the next result to be set aside gets."""
    places = _earlier(folder)
    return folder / "earlier" / str(int(places[-1].name) + 1 if places else 1)


def set_aside(folder: Path, names: Iterable[str], place: Path | None = None) -> None:
    """Move those of a folder's files and subfolders that exist to `place`, which is an `earlier/N` in it.

    By default they join the last result that was moved there, unless their names are taken. The move is noted
    first, so that `finish_moves` can complete it after a kill.
    """
    finish_moves(folder)
    present = [name for name in names if (folder / name).exists()]
    if not present:
        return
    if place is None:
        results = [path for path in _earlier(folder) if (path / "metrics.json").exists()]
        joins = results and not any((results[-1] / name).exists() for name in present)
        place = results[-1] if joins else next_earlier(folder)
    note = folder / _MOVES.replace("*", uuid.uuid4().hex)
    write_text(note, json.dumps({"number": int(place.name), "names": present}))
    finish_moves(folder)


def finish_moves(folder: Path) -> None:
    """Carry out the moves that `set_aside` has noted in a folder."""
    for note in list(folder.glob(_MOVES)):
        with suppress(FileNotFoundError):  # under torchrun, another party may be making the same moves
            move = json.loads(note.read_bytes())
            for name in move["names"]:
                target = folder / "earlier" / str(move["number"]) / name
                if (folder / name).exists() and not target.exists():
                    target.parent.mkdir(parents=True, exist_ok=True)
                    with suppress(FileNotFoundError):
                        (folder / name).rename(target)
            note.unlink()


def text_and_warning(path: Path, encoding: str | None = None) -> tuple[str, str]:
    """Return a file's text and, if its encoding was guessed and is not UTF-8, a warning that names it."""
    import chardet

    advice = "save it as UTF-8, or set dataset.encoding"
    try:
        content = path.read_bytes()
        used = encoding or chardet.detect(content, max_bytes=len(content) + 1, **_DETECTION)["encoding"]
        if used is None:
            raise InputError(f"{path} is not text in any known encoding: {advice}.")
        text = content.decode(used).removeprefix("\ufeff")
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}. Check the path.") from None
    except LookupError:
        raise InputError(f"dataset.encoding={encoding} is not known: give one such as cp1252.") from None
    except UnicodeError:
        raise InputError(f"{path} is not text in {used}: {advice}.") from None
    if encoding or used.startswith(("ascii", "utf-8")):
        return text, ""
    return text, f"{path} is not UTF-8, and is read as {used}. If that is wrong, {advice}."


def read_text(path: Path, encoding: str | None = None) -> str:
    """Return a file's text. Without an `encoding` it is detected, and any but UTF-8 is named."""
    text, warning = text_and_warning(path, encoding)
    if warning:
        warn_once(warning)
    return text


def parse_json(text: str, place: object) -> Any:
    """Return the value of some JSON. `place` names it in an error."""
    try:
        return json.loads(text)
    except RecursionError:
        raise InputError(
            f"{place} is nested too deeply to be data: check that it is the right file."
        ) from None
    except ValueError as error:  # also a number of thousands of digits
        raise InputError(f"{place} is not valid JSON ({error}). Download or export it again.") from None


def read_json(path: Path, encoding: str | None = None) -> Any:
    """Return the value of a JSON file."""
    return parse_json(read_text(path, encoding), path)


def existing_folder(value: str | Path, setting: str) -> Path:
    """Return a setting's path with `~` expanded, or raise if it is not a folder."""
    folder = Path(value).expanduser()
    if not folder.is_dir():
        raise InputError(f"{setting}={value} is not a folder: give the path of one that exists.")
    return folder


def check_size(path: Path, limit_gb: float, setting: str) -> None:
    """Raise if a file is larger than the limit, and name the setting that lifts it."""
    if (size := path.stat().st_size / 1e9) > limit_gb:
        raise InputError(f"{path} is {size:.3g} GB, over the limit of {limit_gb:g} GB: raise {setting}.")


def is_junk(name: str) -> bool:
    """Tell whether an operating system or archiver made this file or folder."""
    return name.startswith(".") or name in ("__MACOSX", "@eaDir", "$RECYCLE.BIN")


def natural_order(name: str) -> list[tuple[int, str]]:
    """Return a sorting key under which "layer2" comes before "layer10"."""
    return [(int(part), "") if part.isdecimal() else (-1, part) for part in re.split(r"(\d+)", name)]


def _warn_of_folder(error: OSError) -> None:
    if not isinstance(error, FileNotFoundError):
        warn_once(f"The folder {error.filename} is left out: {error.strerror}.")


def walk_files(folder: Path) -> Iterator[Path]:
    """Yield every file below a folder but junk and our own output, following each linked folder once."""
    visited = set[Path]()
    for parent, folders, names in os.walk(folder, onerror=_warn_of_folder, followlinks=True):
        if (real := Path(parent).resolve()) in visited or (visited and WORKDIR_MARK in names):
            folders.clear()
            continue
        visited.add(real)
        folders[:] = sorted(name for name in folders if not is_junk(name))
        yield from (Path(parent, name) for name in sorted(names) if not is_junk(name))
