"""The concepts that the user calls sensitive."""

import unicodedata
from collections.abc import Iterable, Sequence

from bodhi_exp.core.errors import InputError, nearest, require

NAMED_SETS = {"traffic": ("person", "car", "truck", "bus")}


def plain(name: str) -> str:
    """Return a concept's name in lower case, with single spaces and composed accents, as names are compared."""
    return " ".join(unicodedata.normalize("NFC", name).casefold().split())


def concept_list(concepts: str | Sequence[str]) -> tuple[str, ...]:
    """Return a list of concepts, one concept or a named set in a canonical form."""
    names = NAMED_SETS.get(plain(concepts), [concepts]) if isinstance(concepts, str) else concepts
    cleaned = tuple(sorted({plain(name) for name in names} - {""}))
    require((cleaned, "concepts is empty: name at least one, such as concepts=[person]."))
    return cleaned


def require_known(concepts: Iterable[str], known: Iterable[str], owner: str, remedy: str = "") -> None:
    """Raise for each concept that is not among the labels that `owner` knows, and name the nearest."""
    names = {plain(name) for name in known}
    unknown = [name for name in concepts if plain(name) not in names]
    if unknown:
        lines = [
            f"{owner} has no '{name}'. Nearest: {nearest(plain(name), names)}.{remedy}" for name in unknown
        ]
        raise InputError("\n".join(lines))
