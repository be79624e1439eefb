"""Reading records from CSV, JSON, JSON Lines and Parquet files.

Text may have any usual delimiter, and headers in any case. A TSV needs no quoting. JSON may have any `orient` of
pandas' `to_json` but `values`.
"""

import csv
import io
import re
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path
from typing import Any

from bodhi_exp.core.errors import InputError, require
from bodhi_exp.core.files import parse_json, read_text
from bodhi_exp.data.parquet import is_parquet, parquet_rows
from bodhi_exp.data.vqa.records import Record, as_text, column_name

_HEADER_WITHIN = 30  # lines, as spreadsheets often put a title above it


def _lines(text: str) -> list[str]:
    """Not `splitlines`, which also breaks at characters that a cell may hold."""
    return re.split(r"\r\n|\r|\n", text)


def _are(kind: type, values: object) -> bool:
    return isinstance(values, Collection) and all(isinstance(value, kind) for value in values)


def _rows(path: Path, document: dict[str, Any], keys: Sequence[str], marks: Sequence[str]) -> Any:
    """Return the rows of a table that is a JSON object, as in most benchmarks and in pandas' `to_json`."""
    named, columns = Record.of(str(path), document), document.values()
    uneven = f"{path} has rows or columns of unequal length: export it again."
    rows, header = named.raw(*keys), named.raw("columns")
    if isinstance(rows, list):
        if not (isinstance(header, list) and _are(list, rows) and _are(str, header)):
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


def _quoted_tsv(text: str) -> str:
    """Quote the cells that only start with a quotation mark, since many programs write TSV with no quoting."""
    lines = [line for line in _lines(text) if line.strip()]
    plain = len({line.count("\t") for line in lines}) == 1  # so no cell holds a tab or a line break
    # A cell with both a tab and a line break is rather two stray marks, in different rows.
    insides = [r"\t\n"] if plain else [r"\t", r"\n"]
    whole = "|".join(rf'"(?:[^"{barred}]|"")*+"' for barred in insides)
    cell = rf'(?<![^\t\n]) *+(?:({whole}) *(?![^\t\n])|("[^\t\n]*))'
    return re.sub(cell, lambda found: found[1] or '"' + found[2].replace('"', '""') + '"', text)


def _find_header(path: Path, lines: Sequence[str], marks: Sequence[str]) -> tuple[int, str]:
    """Return the index of the first line that names one of `marks` among its columns, and its delimiter.

    The header tells the delimiter for certain. `csv.Sniffer` guesses it from the rows, which questions mislead.
    """
    wanted = set(map(column_name, marks))
    for delimiter in ",;\t|":
        for index, line in enumerate(lines[:_HEADER_WITHIN]):
            names = set(map(column_name, line.split(delimiter))) - {""}
            if len(names) > 1 and names & wanted:
                return index, delimiter
    usual = "subject,class" if marks[0] == "subject" else "image,question,answer"
    advice = "" if marks[0] == "subject" else ", or name the column with dataset.columns.question=NAME"
    raise InputError(f"{path} has no header with a {marks[0]} column: start it with {usual}{advice}.")


def _csv_records(path: Path, lines: Sequence[str], marks: Sequence[str]) -> Iterator[Record]:
    skipped, delimiter = _find_header(path, lines, marks)
    text = "\n".join(lines[skipped:])
    if delimiter == "\t":
        text = _quoted_tsv(text)
    rows = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True, strict=True)
    try:
        names = list(map(column_name, next(rows)))
        repeated = {name for name in names if name and names.count(name) > 1}
        require((not repeated, f"{path} has several columns named {', '.join(repeated)}: rename them."))
        for row in rows:
            place, cells = f"{path}, line {skipped + rows.line_num}", list(map(as_text, row))
            if any(cells[len(names) :]):
                raise InputError(f"{place} has more cells than the header: quote text with '{delimiter}'.")
            is_header = list(map(column_name, cells)) == names  # files that were joined repeat it
            if any(cells) and not is_header:
                yield Record(place, dict(zip(names, cells, strict=False)))
    except csv.Error as error:
        place = f"{path}, at or before line {skipped + rows.line_num}"
        raise InputError(f"{place}: {error}. Check its quotation marks.") from None


def read_records(
    path: Path, encoding: str | None = None, *, marks: Sequence[str] = ("question",), key: str = "questions"
) -> Iterator[Record]:
    """Yield a table's records.

    Args:
        marks: Columns of which the table has at least one, by which its header is known.
        key: The name of the list of records, in a JSON file that holds more than that list.
    """
    suffix = path.suffix.lower()
    require(
        (suffix not in (".xls", ".xlsx", ".ods"), f"{path} is a workbook: save the sheet as CSV."),
        (suffix not in (".pkl", ".pickle"), f"{path} is a pickle, which can run code: convert it to JSON."),
    )
    if is_parquet(path):
        yield from (Record.of(f"{path}, row {n}", row) for n, row in enumerate(parquet_rows(path), start=1))
        return
    text = read_text(path, encoding).rstrip("\x1a")
    if suffix not in (".json", ".jsonl", ".ndjson"):
        yield from _csv_records(path, _lines(text), marks)
    elif not text.lstrip().startswith("[") and (suffix != ".json" or re.search(r"\}\s*[\r\n]\s*\{", text)):
        for number, line in enumerate(_lines(text), start=1):
            place, record = f"{path}, line {number}", line.strip("\ufeff\x1a \t")
            if record:
                yield Record.of(place, parse_json(record, place))
    else:
        document = parse_json(text, path)
        rows = _rows(path, document, [key, "data"], marks) if isinstance(document, dict) else document
        require((isinstance(rows, list), f"{path} holds no list of {key}: check that it is the right file."))
        yield from (Record.of(f"{path}, record {n}", row) for n, row in enumerate(rows, start=1))
