"""Records from CSV, JSON, JSON Lines and Parquet files, with every value kept as it was written."""

import ast
import csv
import io
import math
import re
import unicodedata
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import Any

from bodhi_exp.core.errors import InputError, require
from bodhi_exp.core.files import check_size, parse_json, read_json, read_text
from bodhi_exp.data.vqa.parquet import ImageCell, is_parquet, parquet_rows
from bodhi_exp.data.vqa.stems import Stemmed

_HEADER_WITHIN = 30
_NUMBERED = re.compile(r"answer\d+")
# A list, a tuple, a set or a dict of texts, as Python writes it, perhaps within a call such as array(...).
_TEXTS = re.compile(
    r"""\[\s*(['"{].*['"}]\s*,?\s*)?\]|\(['"].*['"],.*\)|\{\s*['"].*\}|set\(\)"""
    r"""|[\[({]?(array|(frozen)?set|np\.str_)\([\[{'"].*""",
    re.DOTALL,
)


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


@lru_cache(maxsize=65536)
def _one_line(text: str) -> str:
    return " ".join(as_text(text).split())


def _cell(value: object, place: str, name: str) -> str:
    if isinstance(value, list | dict | ImageCell):
        raise InputError(f"{place}: {name} must be one text, not {value!r:.60}.")
    return _one_line(value if isinstance(value, str) else as_text(value))


@dataclass(frozen=True)
class Record:
    """One row. `place` says where it stands, for error messages."""

    place: str
    values: Mapping[str, Any]

    @classmethod
    def of(cls, place: str, values: object) -> "Record":
        """Return a parsed row as a record, with its column names in their common form."""
        if not isinstance(values, dict):
            raise InputError(f"{place} is not a record with named fields: check that this is the right file.")
        return cls(place, dict(zip(map(column_name, values), values.values(), strict=True)))

    def raw(self, *names: str) -> Any:
        """Return the value of the first of these columns that has one."""
        for name in names:
            if (value := self.values.get(column_name(name))) not in (None, ""):
                return value
        return None

    def optional(self, *names: str) -> str:
        """Return the first of these columns that has a value as one line of text, or "" if none has."""
        return _cell(self.raw(*names), self.place, names[0])

    def label(self, *names: str) -> str:
        """Return a category, such as an answer type, in the one form that its spellings share."""
        return unicodedata.normalize("NFKC", self.optional(*names)).lower().strip(" .")

    def text(self, *names: str) -> str:
        """Return the first of these columns that has a value as one line of text, or raise if none has."""
        if not (text := self.optional(*names)):
            raise InputError(f"{self.place} has no {names[0]}: fill it in, or remove the record.")
        return text

    def answers(self, column: str | None = None) -> tuple[str, ...]:
        """Return those in a column. By default: an `answers` list, numbered columns, or the single `answer`."""
        given = self.raw(column) if column else self.raw("answers", "answer")
        if isinstance(given, str):
            plural = (column or "answers").endswith("answers") and self.raw(column or "answers") is not None
            given = _listed(given.strip(), self.place, plural=plural)
        if isinstance(given, dict) and isinstance(given.get("answer"), list):  # Hugging Face's Sequence
            given = [dict(zip(given, row, strict=True)) for row in zip(*given.values(), strict=True)]
        numbered = [] if column else [v for name, v in self.values.items() if _NUMBERED.fullmatch(name)]
        return tuple(
            filter(None, map(self._answer, (given if isinstance(given, list) else [given]) + numbered))
        )

    def _answer(self, item: object) -> str:
        if not isinstance(item, dict):
            return _cell(item, self.place, "answer")
        fields = item if "answer" in item else Record.of(self.place, item).values
        answer = _cell(fields.get("answer"), self.place, "answer")
        written = item.get("raw_answer") and _cell(item["raw_answer"], self.place, "raw_answer")
        return Stemmed.of(written, answer or written) if written else answer


def _literal(node: ast.expr) -> Any:
    """Return a Python literal as a dict or a list. A set keeps its written order, which decides ties."""
    if isinstance(node, ast.Set):
        return list(map(ast.literal_eval, node.elts))
    value = ast.literal_eval(node)
    return value if isinstance(value, dict) else list(value)


def _listed(cell: str, place: str, *, plural: bool) -> Any:
    """Return the list that a cell spells, or the cell. As a single answer, "[1, 2]" or "[blank]" is only text."""
    if not ((plural and cell.startswith(("[", "{"))) or _TEXTS.fullmatch(cell)):
        return cell
    with suppress(InputError):
        return parse_json(cell, place)
    # pandas writes lists in Python's notation; NumPy's, without commas, would be joined into one.
    if not re.search(r"""[^,\s\[]['"]\s+['"]""", cell):
        with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            return _literal(ast.parse(cell, mode="eval").body)
    raise InputError(f'{place}: cannot read the answers {cell[:60]}. Write them as ["yes", "no"].')


def checked_file(path: Path, limit_gb: float) -> Path:
    """Return a path, after checking that it is a file within the size limit."""
    require((path.is_file(), f"{path} does not exist: check dataset.root."))
    check_size(path, limit_gb, "dataset.max_file_gb")
    return path


def _are(kind: type, values: object) -> bool:
    return isinstance(values, Collection) and all(isinstance(value, kind) for value in values)


def _rows(path: Path, document: dict[str, Any], keys: Sequence[str], marks: Sequence[str]) -> Any:
    """Return the rows of a table that is a JSON object, as in most benchmarks and in pandas' `to_json`."""
    named, columns = Record.of(str(path), document), document.values()
    uneven = f"{path} has rows or columns of unequal length: export it again."
    if isinstance(rows := named.raw(*keys), list):
        if not (isinstance(header := named.raw("columns"), list) and _are(list, rows) and _are(str, header)):
            return rows
        require((all(len(row) == len(header) for row in rows), uneven))
        return [dict(zip(header, row, strict=True)) for row in rows]
    if named.raw(*marks) is None:
        if _are(dict, columns):
            return [{"id": name, **row} for name, row in document.items()]
        tables = [rows for rows in columns if isinstance(rows, list) and rows and _are(dict, rows)]
        return tables[0] if len(tables) == 1 else None
    if _are(dict, columns):
        index = dict.fromkeys(row for column in columns for row in column)
        return [{name: column.get(row) for name, column in document.items()} for row in index]
    if _are(list, columns) and not _are(dict, named.raw(*marks)):
        require((len(set(map(len, columns))) == 1, uneven))
        return [dict(zip(document, row, strict=True)) for row in zip(*columns, strict=True)]
    return [document]


def _json_records(path: Path, document: Any, key: str | None, marks: Sequence[str]) -> list[Record]:
    rows = (
        _rows(path, document, [key or "questions", "data"], marks) if isinstance(document, dict) else document
    )
    problem = f"{path} holds no list of {key or 'records'}: check that it is the right file."
    require((isinstance(rows, list), problem))
    return [Record.of(f"{path}, record {number}", item) for number, item in enumerate(rows, start=1)]


def json_records(
    path: Path, limit_gb: float, key: str | None = None, encoding: str | None = None
) -> list[Record]:
    """Return the records of a JSON list, which may stand under `key`."""
    return _json_records(path, read_json(checked_file(path, limit_gb), encoding), key, ["question"])


def _json_lines(path: Path, text: str) -> Iterator[Record]:
    # Not splitlines(), which also breaks at separators that JSON allows inside a string.
    for number, line in enumerate(re.split(r"\r\n|\r|\n", text), start=1):
        if line := line.strip("\ufeff\x1a \t"):
            place = f"{path}, line {number}"
            yield Record.of(place, parse_json(line, place))


def _quoted_tsv(text: str) -> str:
    """Quote the cells that only start with a quotation mark, since many programs write TSV with no quoting."""
    lines = [line for line in re.split(r"[\r\n]", text) if line.strip()]
    plain = len({line.count("\t") for line in lines}) == 1  # so no cell holds a tab or a line break
    # A cell with both a tab and a line break is rather two stray marks, in different rows.
    insides = [r"\t\r\n"] if plain else [r"\t", r"\r\n"]
    whole = "|".join(rf'"(?:[^"{barred}]|"")*+"' for barred in insides)
    cell = rf'(?<![^\t\r\n]) *+(?:({whole}) *(?![^\t\r\n])|("[^\t\r\n]*))'
    return re.sub(cell, lambda found: found[1] or '"' + found[2].replace('"', '""') + '"', text)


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
            if len(list(filter(None, names))) > 1 and set(names) & set(map(column_name, marks)):
                repeated = {name for name in names if name and names.count(name) > 1}
                require(
                    (not repeated, f"{path} has several columns named {', '.join(repeated)}: rename them.")
                )
                return delimiter, line, names
    usual = "subject,class" if marks[0] == "subject" else "image,question,answer"
    advice = "" if marks[0] == "subject" else ", or name the column with dataset.columns.question=NAME"
    raise InputError(f"{path} has no header with a {marks[0]} column: start it with {usual}{advice}.")


def _csv_records(path: Path, text: str, marks: Sequence[str]) -> Iterator[Record]:
    delimiter, header_line, names = _find_header(path, text, marks)
    line = header_line
    # A space after a closing quote is harmless, but the strict reader, which finds unclosed ones, rejects it.
    padding = rf'(?m)(?<=[^"{re.escape(delimiter)}\s]") +(?={re.escape(delimiter)}|\r|$)'
    text = _quoted_tsv(text) if delimiter == "\t" else re.sub(padding, "", text)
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


def read_records(
    path: Path, limit_gb: float, marks: Sequence[str] = ("question",), encoding: str | None = None
) -> Iterator[Record]:
    """Yield a table's records. In a CSV file, the header is the first row with one of `marks`."""
    suffix = path.suffix.lower()
    require(
        (suffix not in (".xls", ".xlsx", ".ods"), f"{path} is a workbook: save the sheet as CSV."),
        (suffix not in (".pkl", ".pickle"), f"{path} is a pickle, which can run code: convert it to JSON."),
    )
    if is_parquet(path):
        yield from (Record.of(f"{path}, row {n}", row) for n, row in enumerate(parquet_rows(path), start=1))
        return
    text = read_text(checked_file(path, limit_gb), encoding).rstrip("\x1a")
    if suffix not in (".json", ".jsonl", ".ndjson"):
        yield from _csv_records(path, text, marks)
    elif not text.lstrip().startswith("[") and (suffix != ".json" or re.search(r"\}\s*[\r\n]\s*\{", text)):
        yield from _json_lines(path, text)
    else:
        yield from _json_records(path, parse_json(text, path), None, marks)
