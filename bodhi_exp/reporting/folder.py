"""A result's files: its metrics, both versions of its page, and its tables and charts."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from numbers import Integral, Real
from pathlib import Path
from typing import Any

import xxhash

from bodhi_exp.core.errors import require
from bodhi_exp.core.files import atomic, remove_partial_files
from bodhi_exp.core.manifest import Format
from bodhi_exp.reporting.page import Chart, Page, Table, render_page
from bodhi_exp.reporting.tables import to_csv

_UNFINISHED, _SAVING = ".bodhi-saving.json", Format("bodhi-exp unfinished save")
RUN_FOLDER = Format("", version_key="format_version")

Metric = float | int | str | None


def plain_metrics(metrics: Mapping[str, Any]) -> dict[str, Metric]:
    """Return metrics as strict JSON holds them, with None where a figure is undefined."""

    def plain(value: Any) -> Metric:
        if isinstance(value, Integral):
            return int(value)
        if isinstance(value, Real):
            return float(value) if math.isfinite(value) else None
        return None if value is None else str(value)

    return {name: plain(value) for name, value in metrics.items()}


@dataclass(frozen=True)
class ResultFile:
    """A file that is ready to be written, and whether it is safe to share."""

    name: str
    content: bytes
    shareable: bool


def _text_file(name: str, text: str, *, shareable: bool) -> ResultFile:
    return ResultFile(name, text.encode(errors="backslashreplace"), shareable)


def page_files(page: Page) -> list[ResultFile]:
    """Return both versions of a page, and its tables and charts."""
    files = [
        _text_file("report.html", render_page(page, private=True), shareable=False),
        _text_file("summary.html", render_page(page.shared or page, private=False), shareable=True),
    ]
    shareable = (
        page.shared is None
    )  # a page has a stand-in if its tables and charts name a file or a question
    for block in page.blocks:
        if isinstance(block, Table):
            text = to_csv(block.frame)
            files.append(_text_file(f"{block.name}.csv", text, shareable=shareable and not block.private))
        elif isinstance(block, Chart):
            for suffix, content in block.drawing.items():
                files.append(ResultFile(f"{block.name}.{suffix}", content, shareable and not block.private))
    return files + [_text_file(name, text, shareable=shareable) for name, text in page.texts.items()]


def result_files(metrics: Mapping[str, Any], page: Page) -> list[ResultFile]:
    """Return a result's files. `metrics.json` is the last, so a folder that has it has them all."""
    text = RUN_FOLDER.text(plain_metrics(metrics))
    return [*page_files(page), _text_file("metrics.json", text, shareable=True)]


def checksums_of(files: Iterable[ResultFile]) -> dict[str, str]:
    """Return each file's checksum by its name. Stored before the files, these tell them from the user's."""
    return {file.name: xxhash.xxh3_128_hexdigest(file.content) for file in files}


def write_files(folder: Path, files: Iterable[ResultFile]) -> None:
    """Write the files in order, each whole or not at all."""
    for file in files:
        with atomic(folder / file.name) as temporary:
            temporary.write_bytes(file.content)


def remove_written(folder: Path, checksums: Mapping[str, str]) -> None:
    """Delete the files that are still just as they were written."""
    for name, checksum in checksums.items():
        path = folder / name
        if path.is_file() and xxhash.xxh3_128_hexdigest(path.read_bytes()) == checksum:
            path.unlink()


def save_result(folder: Path, metrics: Mapping[str, Any], page: Page) -> Path:
    """Write a result where it replaces no file but those of an interrupted save, and return its report."""
    files, unfinished = result_files(metrics, page), folder / _UNFINISHED
    if unfinished.exists():
        remove_written(folder, _SAVING.read(unfinished)["checksums"])
    taken = [file.name for file in files if (folder / file.name).exists()]
    require(
        (not taken, f"{folder} already holds {', '.join(taken)}: choose another folder, or remove those.")
    )
    remove_partial_files(folder.glob(".*"))
    _SAVING.write(unfinished, {"checksums": checksums_of(files)})
    write_files(folder, files)
    unfinished.unlink()
    return folder / "report.html"
