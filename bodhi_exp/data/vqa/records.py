"""One row of a table, with every value kept as it was written."""

import ast
import math
import re
import unicodedata
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

from bodhi_exp.core.errors import InputError
from bodhi_exp.core.files import parse_json
from bodhi_exp.data.parquet import ImageCell
from bodhi_exp.data.vqa.stems import Stemmed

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
def one_line(text: str) -> str:
    """Return a text with single spaces, as a record's cells are compared."""
    return " ".join(as_text(text).split())


def _cell(value: object, place: str, name: str) -> str:
    if isinstance(value, list | dict | ImageCell):
        raise InputError(f"{place}: {name} must be one text, not {value!r:.60}.")
    return one_line(value if isinstance(value, str) else as_text(value))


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
        items = given if isinstance(given, list) else [given]
        return tuple(filter(None, map(self._answer, items + numbered)))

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
