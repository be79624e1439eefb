"""Pairing a video's pictures with the frame numbers of its annotations.

- Pictures that are numbered from 1, or cut from a longer video, go by the number in their name, as in 000301.jpg.
- If they are numbered from 0, the first is frame 1, unless gt.txt has a frame 0.
- If they are named by time, or numbered in steps that gt.txt does not use, they go in the order of their names.
"""

import re
from collections.abc import Collection, Sequence
from itertools import pairwise
from pathlib import Path

from bodhi_exp.core.errors import InputError, require
from bodhi_exp.core.files import natural_order
from bodhi_exp.core.progress import warn_once

_ADVICE = "set dataset.first_frame to the number that gt.txt gives to the first picture"


def _counters(files: Sequence[Path]) -> list[int]:
    """Return the number in each name if the names differ in nothing but one number, and otherwise none."""
    parts = [re.split(r"(\d+)", path.stem) for path in files]
    if len({tuple(one[::2]) for one in parts}) > 1 or len(parts[0]) == 1:
        return []
    columns = [[int(one[place]) for one in parts] for place in range(1, len(parts[0]), 2)]
    varying = [column for column in columns if len(set(column)) > 1] or columns[-1:]
    return varying[0] if len(varying) == 1 else []


def _first_frame(folder: Path, counters: Sequence[int], annotated: Collection[int]) -> int:
    """Return the number that the annotations give to the first picture."""
    low, high, last = counters[0], counters[-1], max(annotated)
    if low == 1 or low == min(annotated):
        return low
    length = high - low + 1
    by_name = low > 0 and any(low <= frame <= high for frame in annotated)
    if by_name and (last > length or min(annotated) > low):  # a part of a longer video
        return low
    problem = f"The pictures in {folder} are numbered {low} to {high}, and the frames in gt.txt run to {last}"
    require((low == 0 or last == length or (last < length and not by_name), f"{problem}: {_ADVICE}."))
    first = 0 if 0 in annotated else 1
    if last != length:
        warn_once(f"{problem}. The first picture is taken as frame {first}; if it is not, {_ADVICE}.")
    return first


def numbered_frames(
    folder: Path, files: Sequence[Path], annotated: Collection[int], first: int | None
) -> dict[int, Path]:
    """Return a folder's pictures by frame number, in order.

    Args:
        annotated: The frames that have annotations. One that is missing between two pictures is listed too,
            which makes it an error or a counted skip.
        first: The number of the first picture, if the user gave it.
    """
    files = sorted(files, key=lambda path: natural_order(path.as_posix()))
    if not annotated:
        return dict(enumerate(files))
    twins = [f"{a.name} and {b.name}" for a, b in pairwise(files) if a.stem == b.stem]
    counters = _counters(files)
    if counters and len(set(counters)) < len(files):
        twins.append("two pictures")
    if twins:
        raise InputError(f"In {folder}, {twins[0]} are the same frame: keep one.")
    steps, fits = {b - a for a, b in pairwise(counters)}, max(annotated) <= len(files) + (first or 1) - 1
    # Names that step evenly or hold the time come from an extractor, and the annotations count its pictures.
    spaced = len(files) > 2 and min(steps, default=1) > 1 and fits and not set(annotated) <= set(counters)
    if spaced or not counters:
        problem = f"{folder} has {len(files)} pictures, and the frames in gt.txt run to {max(annotated)}"
        require((fits or first is not None, f"{problem}: name each by its frame, like 000001.jpg."))
        if max(annotated) != len(files) and first is None:
            warn_once(f"{problem}. They are paired in the order of their names, which are no frame numbers.")
        if first is None:
            first = 0 if 0 in annotated else 1
        return dict(enumerate(files, start=first))
    named = dict(sorted(zip(counters, files, strict=True)))
    shift = (_first_frame(folder, list(named), annotated) if first is None else first) - min(named)
    frames = {counter + shift: path for counter, path in named.items()}
    low, high = min(frames), max(frames)
    absent = {n: files[0].with_stem(f"{n - shift:06}") for n in annotated if low < n < high}
    return dict(sorted((absent | frames).items()))
