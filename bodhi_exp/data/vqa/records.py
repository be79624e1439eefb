"""Records from CSV, JSON, JSON Lines and Parquet files, with every value kept as it was written."""

import ast
import csv
import io
import json
import math
import re
import unicodedata
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import Any

from bodhi_exp.core.errors import InputError, require
from bodhi_exp.core.files import check_size, read_text
from bodhi_exp.data.vqa.parquet import Cell, parquet_rows

_HEADER_WITHIN = 30


@lru_cache(maxsize=1024)
def column_name(name: object) -> str:
    """Return a header in the one form that "Image ID", "imageId" and "image_id" share."""
    return re.sub(r"[\W_]+", "", str(name).casefold())


def as_text(value: object) -> str:
    """Return a cell as trimmed text. Only a true null is empty: "None" and "NA" are words."""
    if value is None or (isinstance(value, float) and math.isnan(value)):
        return ""
    if isinstance(value, float) and value.is_integer():
        value = int(value)
    return unicodedata.normalize("NFC", str(value)).replace("\u200b", "").replace("\0", "").strip()


@dataclass(frozen=True)
class Record:
    """One row. `place` says where it stands, for error messages."""

    place: str
    values: Mapping[str, Any]

    @classmethod
    def of(cls, place: str, values: object) -> "Record":
        if not isinstance(values, Mapping):
            raise InputError(f"{place} is not a record with named fields: check that this is the right file.")
        return cls(place, {column_name(name): value for name, value in values.items()})

    def raw(self, *names: str) -> Any:
        """Return the value of the first of these columns that has one."""
        return next(
            (v for name in names if (v := self.values.get(column_name(name))) not in (None, "")), None
        )

    def optional(self, *names: str) -> str:
        value = self.raw(*names)
        require(
            (
                not isinstance(value, list | dict | Cell),
                f"{self.place}: {names[0]} must be one text, not {value!r:.60}.",
            )
        )
        return " ".join(as_text(value).split())

    def label(self, *names: str) -> str:
        """Return a category, such as an answer type, in the one form that its spellings share."""
        return unicodedata.normalize("NFKC", self.optional(*names)).lower().strip(" .")

    def text(self, *names: str) -> str:
        text = self.optional(*names)
        require((text, f"{self.place} has no {names[0]}: fill it in, or remove the record."))
        return text

    def answers(self) -> tuple[str, ...]:
        """Return those of an `answers` list, of numbered columns, or the single `answer`."""
        given = self.raw("answers", "answer")
        if isinstance(given, str) and "answers" in self.values and given.lstrip().startswith("["):
            given = _listed(given, self.place)
        numbered = [value for name, value in self.values.items() if re.fullmatch(r"answer\d+", name)]
        items = (given if isinstance(given, list) else [given]) + numbered
        texts = [
            Record.of(self.place, item if isinstance(item, dict) else {"answer": item}) for item in items
        ]
        return tuple(filter(None, (record.optional("answer") for record in texts)))


def _listed(cell: str, place: str) -> Any:
    try:
        return parse_json(cell, place)
    except InputError:
        try:
            # pandas writes lists in Python's notation; NumPy's, without commas, would be joined into one.
            if not re.search(r"""['"]\s+['"]""", cell):
                return ast.literal_eval(cell.strip())
        except (ValueError, SyntaxError):
            pass
    raise InputError(f'{place}: cannot read the answers {cell[:60]}. Write them as ["yes", "no"].')


def parse_json(text: str, place: object) -> Any:
    try:
        return json.loads(text)
    except (json.JSONDecodeError, RecursionError) as error:
        raise InputError(f"{place} is not valid JSON ({error}). Download or export it again.") from None


def checked(path: Path, limit_gb: float) -> Path:
    require((path.is_file(), f"{path} does not exist: check dataset.root."))
    check_size(path, limit_gb, "dataset.max_file_gb")
    return path


def json_records(path: Path, limit_gb: float, key: str | None = None) -> list[Record]:
    """Return the records of a JSON list, which may stand under `key`."""
    document = parse_json(read_text(checked(path, limit_gb)), path)
    if isinstance(document, dict):
        document = Record.of(str(path), document).raw(key or "questions", "data")
    require(
        (
            isinstance(document, list),
            f"{path} holds no list of {key or 'records'}: check that it is the right file.",
        )
    )
    return [Record.of(f"{path}, record {number}", item) for number, item in enumerate(document, start=1)]


def _json_lines(path: Path, limit_gb: float) -> Iterator[Record]:
    # Not splitlines(), which also breaks at separators that JSON allows inside a string.
    for number, line in enumerate(re.split(r"\r\n|\r|\n", read_text(checked(path, limit_gb))), start=1):
        if line := line.strip("\ufeff\x1a \t"):
            place = f"{path}, line {number}"
            yield Record.of(place, parse_json(line, place))


def _csv_rows(text: str, delimiter: str, *, strict: bool) -> Iterator[tuple[int, list[str]]]:
    reader = csv.reader(
        io.StringIO(text, newline=None), delimiter=delimiter, skipinitialspace=True, strict=strict
    )
    for row in reader:
        yield reader.line_num, row


def _find_header(path: Path, text: str, marks: Sequence[str]) -> tuple[str, int, list[str]]:
    """Return the delimiter, the header's line and its names. Spreadsheets often put a title above it."""
    opening = "\n".join(text[:100_000].splitlines()[:_HEADER_WITHIN])
    for delimiter in ",;\t|":
        for line, row in _csv_rows(opening, delimiter, strict=False):
            names = [column_name(cell) for cell in row]
            if len(list(filter(None, names))) > 1 and set(names) & set(marks):
                repeated = {name for name in names if name and names.count(name) > 1}
                require(
                    (not repeated, f"{path} has several columns named {', '.join(repeated)}: rename them.")
                )
                return delimiter, line, names
    usual = "subject,class" if marks[0] == "subject" else "image,question,answer"
    raise InputError(f"{path} has no header with a {marks[0]} column: start it with {usual}.")


def _csv_records(path: Path, limit_gb: float, marks: Sequence[str]) -> Iterator[Record]:
    text = read_text(checked(path, limit_gb)).rstrip("\x1a")
    delimiter, header_line, names = _find_header(path, text, marks)
    line = header_line
    # A space after a closing quote is harmless, but the strict reader, which finds unclosed ones, rejects it.
    text = re.sub(
        rf'(?<=[^"{re.escape(delimiter)}\s]") +(?={re.escape(delimiter)}|\r|$)', "", text, flags=re.MULTILINE
    )
    try:
        for line, row in _csv_rows(text, delimiter, strict=True):
            cells = [as_text(cell) for cell in row]
            if line <= header_line or not any(cells) or [column_name(cell) for cell in cells] == names:
                continue
            fits = not any(cells[len(names) :])
            require(
                (
                    fits,
                    f"{path}, line {line} has more cells than the header: quote text with '{delimiter}'.",
                )
            )
            yield Record(f"{path}, line {line}", dict(zip(names, cells, strict=False)))
    except csv.Error as error:
        raise InputError(f"{path}, after line {line}: {error}. Check its quotation marks.") from None


def read_records(path: Path, limit_gb: float, marks: Sequence[str] = ("question",)) -> Iterator[Record]:
    """Yield a table's records. In a CSV file, the header is the first row with one of `marks`."""
    suffix = path.suffix.lower()
    require(
        (suffix not in (".xls", ".xlsx", ".ods"), f"{path} is a workbook: save the sheet as CSV."),
        (suffix not in (".pkl", ".pickle"), f"{path} is a pickle, which can run code: convert it to JSON."),
    )
    if suffix in (".parquet", ".pq"):
        yield from (Record.of(f"{path}, row {n}", row) for n, row in enumerate(parquet_rows(path), start=1))
    elif suffix in (".json", ".jsonl", ".ndjson"):
        text = read_text(checked(path, limit_gb)).lstrip()
        one_a_line = not text.startswith("[") and (suffix != ".json" or re.search(r"\}\s*[\r\n]\s*\{", text))
        yield from _json_lines(path, limit_gb) if one_a_line else json_records(path, limit_gb)
    else:
        yield from _csv_records(path, limit_gb, marks)
