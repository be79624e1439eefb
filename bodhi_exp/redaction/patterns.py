"""Narrowing the text that is blanked to the lines that match a pattern, and those that cannot be ruled out."""

import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import product

import numpy as np
from PIL import Image

from bodhi_exp.redaction.networks import LineReading, readings
from bodhi_exp.redaction.rectangles import Rectangle

_LEGIBLE, _PLAUSIBLE = 0.9, 0.5  # mean confidences


def _confidence(reading: LineReading) -> float:
    return float(np.mean(reading.confidences)) if reading.text.strip() else 0


def _covered(rectangle: Rectangle, others: Sequence[Rectangle]) -> float:
    """Return the share of a rectangle that lies in any of the others. A much taller one is not the same text."""
    points = rectangle.points(4, 32)
    inside = np.zeros(points.shape[:2], dtype=bool)
    for other in others:
        reach = (rectangle.length + rectangle.height + other.length + other.height) / 2
        is_near = abs(other.x - rectangle.x) < reach and abs(other.y - rectangle.y) < reach
        if is_near and other.height < 3 * rectangle.height:
            inside |= other.holds(points)
    return float(inside.mean())


def _surrounds(rectangle: Rectangle, lines: Sequence[Rectangle]) -> bool:
    """Tell whether a find is a block around any of some lines, as a coarse scale sees a paragraph."""
    centres = np.array([[line.x, line.y] for line in lines if 2 * line.height < rectangle.height])
    return bool(rectangle.holds(centres.reshape(-1, 2)).any())


def _transcribe(image: Image.Image, found: Iterable[Rectangle]) -> tuple[list[LineReading], list[Rectangle]]:
    """Return every plausible reading of some finds, and the finds that are legible. Repeats are read once."""
    read: list[LineReading] = []
    legible: list[Rectangle] = []
    passed: list[Rectangle] = []
    for rectangle in found:
        if _covered(rectangle, passed) > 0.9:
            continue
        ways = readings(image, rectangle)
        least = _LEGIBLE if _surrounds(rectangle, legible) else _PLAUSIBLE
        read += [way for way in ways if _confidence(way) > least]
        if max(map(_confidence, ways)) > _LEGIBLE:
            legible.append(rectangle)
            passed.append(rectangle.grown(rectangle.height / 4))
    return read, legible


@dataclass(frozen=True)
class _Row:
    """Readings that stand side by side, such as the digits in a form's boxes."""

    pieces: tuple[LineReading, ...]

    @cached_property
    def spellings(self) -> set[str]:
        """The text as it was read, without its spaces, and without the marks that boxes' frames are read as."""
        text = " ".join(piece.text.strip() for piece in self.pieces)
        return {text, text.replace(" ", ""), re.sub(r"[\s|\[\]_]", "", text)}


def _neighbours(read: Sequence[LineReading]) -> Iterator[tuple[int | None, list[int]]]:
    """Yield for each reading the index of the next one in its row, if any, and those of the ones just below it."""
    centres = np.array([[one.rectangle.x, one.rectangle.y] for one in read])
    lengths, heights = np.array([[one.rectangle.length, one.rectangle.height] for one in read]).T
    directions = np.array([one.rectangle.axes[0] for one in read])
    for own in (one.rectangle for one in read):
        along, down = own.axes @ (centres - [own.x, own.y]).T
        gap, height = np.abs(along) - (lengths + own.length) / 2, np.maximum(heights, own.height)
        is_near = (directions @ own.axes[0] > 0.9) & (gap < 2 * height)
        is_level = np.abs(down) < height / 2
        after = np.flatnonzero(is_near & is_level & (along > own.length / 2))
        below = np.flatnonzero(is_near & ~is_level & (down > 0) & (down < 2 * height))
        yield (int(after[along[after].argmin()]) if len(after) else None), below.tolist()


def _wraps(pattern: re.Pattern[str], upper: _Row, lower: _Row) -> bool:
    """Tell whether a match starts in one row and needs the next to be complete."""
    for first, joint, second in product(upper.spellings, ("", " "), lower.spellings):
        for match in pattern.finditer(first + joint + second):
            if match.start() < len(first) and match.end() > len(first + joint):
                head, tail = first[match.start() :], second[: match.end() - len(first + joint)]
                if not (pattern.search(head) or pattern.search(tail)):
                    return True
    return False


def matching(read: Sequence[LineReading], patterns: Sequence[str]) -> list[Rectangle]:
    """Return the rectangles of the rows of text that hold a match, or a part of one that wraps onto the next row."""
    if not read:
        return []
    following, below = zip(*_neighbours(read), strict=True)
    chains = []
    for start in sorted(set(range(len(read))) - set(following)):
        chain = [start]
        while following[chain[-1]] not in (None, *chain):
            chain.append(following[chain[-1]])
        chains.append(chain)
    rows = [_Row(tuple(read[index] for index in chain)) for chain in chains]

    compiled = [re.compile(pattern, re.IGNORECASE) for pattern in patterns]
    private = [one for one in read if any(pattern.search(one.text) for pattern in compiled)]
    for row, chain in zip(rows, chains, strict=True):
        if any(pattern.search(text) for pattern, text in product(compiled, row.spellings)):
            private += row.pieces
        under = {index for own in chain for index in below[own]}
        for lower, other in zip(rows, chains, strict=True):
            if not under.isdisjoint(other) and any(_wraps(pattern, row, lower) for pattern in compiled):
                private += [*row.pieces, *lower.pieces]
    return list(dict.fromkeys(one.rectangle for one in private))


def narrowed(
    image: Image.Image, text: Sequence[Rectangle], barcodes: Sequence[Rectangle], patterns: Sequence[str]
) -> list[Rectangle]:
    """Return what is still to be blanked of some finds, once the legible lines that match no pattern are spared."""
    read, legible = _transcribe(image, text)
    private = matching(read, patterns)
    centres = {(rectangle.x, rectangle.y) for rectangle in private}
    spared = [line for line in legible if (line.x, line.y) not in centres]
    # A line is found several times, and bold print also as a barcode. Sparing it takes dropping all of those.
    others = [*(one for one in text if not _surrounds(one, spared)), *barcodes]
    return private + [one for one in others if not _covered(one, spared) or _covered(one, legible) < 0.5]
