"""A result's files: its metrics and rows, both versions of its page, and its tables and charts."""

import io
import math
import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from numbers import Integral, Real
from pathlib import Path
from typing import Any

import pandas as pd
import xxhash

from bodhi_exp.core.errors import InputError, require
from bodhi_exp.core.files import atomic, existing_folder, remove_partial_files
from bodhi_exp.core.manifest import Format
from bodhi_exp.reporting.page import Chart, Page, Table, render_page
from bodhi_exp.reporting.tables import to_csv

_UNFINISHED, _SAVING = ".bodhi-saving.json", Format("bodhi-exp unfinished save")
RUN_FOLDER = Format("", version_key="format_version")
ROWS_FILE, ROWS = "row_metrics.json", Format("bodhi-exp rows")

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
class Row:
    """One of the many clients that a comparison measures in one run. It is shared, so it names no file or question.

    Args:
        settings: What tells it from the other rows, such as `layer`, `defence`, `strength` and `seed`.
            They override the run's own settings of those names.
        metrics: Its own figures. NaN and infinity count as undefined.
    """

    settings: Mapping[str, str | int]
    metrics: Mapping[str, Metric]

    @property
    def name(self) -> str:
        """The settings that it has a value for, such as "defence=noise strength=2 seed=0"."""
        return " ".join(f"{key}={value}" for key, value in self.settings.items() if value != "")


def whole_rows(rows: Sequence[Row], settings: Mapping[str, str], metrics: Mapping[str, Metric]) -> list[Row]:
    """Return the rows, each with the settings and the metrics of their run too.

    A metric that any row has is never taken from the run, whose figure may be another row's.
    """
    of_rows = {name for row in rows for name in row.metrics}
    shared = {name: value for name, value in metrics.items() if name not in of_rows}
    return [Row({**settings, **row.settings}, {**shared, **row.metrics}) for row in rows]


def rows_in(content: Mapping[str, Any]) -> list[Row]:
    """Return the rows in the parsed content of a `ROWS_FILE`."""
    return [Row(row["settings"], row["metrics"]) for row in content["rows"]]


def read_rows(folder: Path) -> list[Row]:
    """Return the rows of the result in a folder. One that is no comparison has none."""
    path = folder / ROWS_FILE
    return rows_in(ROWS.read(path)) if path.is_file() else []


def released_frontier(metrics: Mapping[str, Any], read: Callable[[str], bytes]) -> list[Row]:
    """Return the rows of a frontier of the first two releases, which have them only in frontier.csv.

    Args:
        metrics: The run's. Any other task's run has no rows.
        read: Returns the content of one of the run's files, given its name.
    """
    if "working_attacks" not in metrics:
        return []
    names = ["defence", "strength"]
    with suppress(InputError, OSError, ValueError, KeyError):  # the file is gone, or is no longer ours
        content = io.BytesIO(read("frontier.csv"))
        table = pd.read_csv(content, dtype=dict.fromkeys(names, str), keep_default_na=False, na_values=[""])
        settings, figures = table[names].fillna(""), table.drop(columns=names)
        if len(table) == metrics["settings"]:
            pairs = zip(settings.to_dict("records"), figures.to_dict("records"), strict=True)
            return [Row(own, plain_metrics(found)) for own, found in pairs]
    return []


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
    # A page has a stand-in if its tables and charts name a file or a question.
    shareable = page.shared is None
    for block in page.blocks:
        if isinstance(block, Table):
            text = to_csv(block.frame)
            files.append(_text_file(f"{block.name}.csv", text, shareable=shareable and not block.private))
        elif isinstance(block, Chart):
            for suffix, content in block.drawing.items():
                files.append(ResultFile(f"{block.name}.{suffix}", content, shareable and not block.private))
    return files + [_text_file(name, text, shareable=shareable) for name, text in page.texts.items()]


def result_files(metrics: Mapping[str, Any], page: Page, rows: Sequence[Row]) -> list[ResultFile]:
    """Return a result's files. `metrics.json` is the last, so a folder that has it has them all."""
    files = page_files(page)
    if rows:
        stored = [{"settings": plain_metrics(r.settings), "metrics": plain_metrics(r.metrics)} for r in rows]
        files.append(_text_file(ROWS_FILE, ROWS.text({"rows": stored}), shareable=True))
    text = RUN_FOLDER.text(plain_metrics(metrics))
    return [*files, _text_file("metrics.json", text, shareable=True)]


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


def save_result(folder: Path, metrics: Mapping[str, Any], page: Page, rows: Sequence[Row] = ()) -> Path:
    """Write a result where it replaces no file but those of an interrupted save, and return its report."""
    files, unfinished = result_files(metrics, page, rows), folder / _UNFINISHED
    if unfinished.exists():
        remove_written(folder, _SAVING.read(unfinished)["checksums"])
    # Another result's rows would be read as this one's.
    names = dict.fromkeys([*(file.name for file in files), ROWS_FILE])
    taken = [name for name in names if (folder / name).exists()]
    require(
        (not taken, f"{folder} already holds {', '.join(taken)}: choose another folder, or remove those.")
    )
    remove_partial_files(folder.glob(".*"))
    _SAVING.write(unfinished, {"checksums": checksums_of(files)})
    write_files(folder, files)
    unfinished.unlink()
    return folder / "report.html"


def saved_metrics(folder: str | os.PathLike[str], setting: str) -> dict[str, Any]:
    """Return the metrics of the run or the saved result that a setting names, by its folder or by that file."""
    file = Path(folder).expanduser()
    if not file.is_file():
        file = existing_folder(os.fspath(folder), setting) / "metrics.json"
    require(
        (file.is_file(), f"{setting}={folder} holds no metrics.json: give a finished run, or a saved result.")
    )
    return dict(RUN_FOLDER.read(file))
