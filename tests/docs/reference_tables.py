"""Reading the reference's sections and tables."""

import re
from functools import cache

from tests.docs.pages import ROOT


def headed(text, level):
    """Return the text under each heading of a level, by its title."""
    parts = re.split(rf"^{'#' * level} (.+)\n", text, flags=re.M)
    return dict(zip(parts[1::2], parts[2::2], strict=True))


@cache
def sections(page):
    """Return the second-level sections of a page of the reference."""
    return headed((ROOT / "docs/reference" / page).read_text("utf-8"), 2)


def rows(text, first):
    """Return the rows, each by its headers, of all tables whose first header is `first`."""
    found = []
    for table in re.findall(r"(?:^\|.*\n)+", text, re.M):
        header, _, *body = ([cell.strip() for cell in line.split("|")[1:-1]] for line in table.splitlines())
        if header[0] == first:
            found += [dict(zip(header, cells, strict=True)) for cells in body]
    return found


def quoted(text):
    """Return every span of code."""
    return re.findall(r"`([^`]+)`", text)


def listed(text, first):
    """Return the names in the first column of all tables whose first header is `first`."""
    return [name for row in rows(text, first) for name in quoted(row[first])]
