"""Text files of annotations: rows of numbers, and lists of class names."""

import math
import re
from collections.abc import Iterator
from itertools import pairwise
from pathlib import Path

from bodhi_exp.core.concepts import plain
from bodhi_exp.core.errors import InputError, require
from bodhi_exp.core.files import read_text

_PADDING = " \t\"'\u00a0\ufeff\x1a"


def _fields(line: str) -> list[str]:
    line = line.replace("\u2212", "-").strip()
    separator = next((mark for mark in ";\t," if mark in line), r"\s+")
    if separator == "," and re.match(r"\d+\s+-?\d", line):  # spaces between numbers, and decimal commas
        separator = r"\s+"
    fields = [field.strip(_PADDING).replace(",", ".") for field in re.split(separator, line)]
    while fields and not fields[-1]:
        fields.pop()
    return fields


def number_rows(path: Path, encoding: str | None, expected: str) -> Iterator[tuple[str, list[float]]]:
    """Yield each row of numbers, after the error to raise if it is not what is `expected`."""
    started = False
    for number, line in enumerate(read_text(path, encoding).splitlines(), start=1):
        fields = _fields(line)
        if not fields or line.lstrip().startswith("#"):
            continue
        numeric = [bool(re.match(r"[+-]?\.?\d", field)) for field in fields]
        if not started and not numeric[0] and sum(numeric) < 4:  # a title or a header
            if {"x2", "xmax", "x_max"} & set(map(str.lower, fields)):
                raise InputError(f"{path} has boxes by their corners: give {expected}.")
            continue
        if ";" in line and (grouped := re.search(r"(?<![^;])[ \"]*-?[1-9]\.\d{3}(?!\d)", line)):
            advice = "Save it with commas between fields."
            raise InputError(f"{path}, line {number}: {grouped[0]} may be in thousands. {advice}")
        problem = f"{path}, line {number}: expected {expected}, but found '{line[:80]}'."
        try:
            row = [float(field) for field in fields]
        except ValueError:
            raise InputError(problem) from None
        if not math.isfinite(sum(row)):
            raise InputError(problem)
        started = True
        yield problem, row


def class_names(path: Path, encoding: str | None) -> list[str]:
    """Return the names in a file that has one on each line."""
    lines = [plain(line.strip(_PADDING + ",;")) for line in read_text(path, encoding).splitlines()]
    lines = [line for line in lines if not line.startswith("# ")]
    names = {place: name for place, name in enumerate(lines) if name}
    steps = {later - earlier for earlier, later in pairwise(names)}  # all 2 where line ends were doubled
    require((names, f"{path} names no class: write one name on each line."))
    if len(steps) > 1:
        raise InputError(
            f"{path} has an empty line, which may or may not be a class: fill it in, or remove it."
        )
    return list(names.values())
