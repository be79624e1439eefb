"""YOLO rows do not say what their columns hold. These checks look at many rows, and refuse a misreading."""

from collections.abc import Mapping, Sequence
from itertools import combinations
from pathlib import Path

from bodhi_exp.core.errors import InputError
from bodhi_exp.core.progress import warn_once

RowsByFile = Mapping[Path, Sequence[Sequence[float]]]  # each file's rows, without their class

_MARGIN = 0.1  # of a box's side, by which a keypoint may lie outside it


def _crosses_itself(points: Sequence[complex]) -> bool:
    def separates(a: complex, b: complex, c: complex, d: complex) -> bool:
        return ((b - a).conjugate() * (c - a)).imag * ((b - a).conjugate() * (d - a)).imag < 0

    edges = zip(points, [*points[1:], points[0]], strict=True)
    return any(separates(*one, *other) and separates(*other, *one) for one, other in combinations(edges, 2))


def _is_pose(row: Sequence[float], step: int) -> bool:
    """Tell whether a row is a box with keypoints of `step` numbers each, rather than a polygon."""
    (x, y, width, height), rest = row[:4], row[4:]

    def in_box(point: Sequence[float]) -> bool:
        return abs(point[0] - x) <= (0.5 + _MARGIN) * width and abs(point[1] - y) <= (0.5 + _MARGIN) * height

    keypoints = [rest[start : start + step] for start in range(0, len(rest) - step + 1, step)]
    shown = [point for point in keypoints if any(point[:2]) and all(point[2:])]
    in_picture = all(abs(at - 0.5) + (0.5 - _MARGIN) * side <= 0.5 for at, side in ((x, width), (y, height)))
    if len(rest) % step > 1 or not in_picture or not all(map(in_box, shown)):  # one more may be a confidence
        return False
    if len(shown) < len(keypoints) or (step == 3 and all(point[2] in (1, 2) for point in shown)):
        return True
    # A small polygon fits in that box too, but with its second corner, and its edges do not cross.
    corners = [complex(*row[start : start + 2]) for start in range(0, len(row) - 1, 2)]
    return not in_box(row[2:4]) or _crosses_itself(corners)


def check_keypoints(files: RowsByFile) -> None:
    """Raise if the long rows are poses. Those all have one length, and their points lie in their boxes."""
    long = []
    for path, rows in files.items():
        long += [(path, row) for row in rows if len(row) > 5]
    if len({len(row) for _, row in long}) != 1:
        return
    if 2 * sum(_is_pose(row, 2) or _is_pose(row, 3) for _, row in long) > len(long):
        raise InputError(
            f"The rows of {long[0][0]} look like boxes with keypoints, and no kpt_shape says so: add it to "
            "data.yaml, or set dataset.rows=boxes. If they are polygons, set dataset.rows=polygons."
        )


def check_fifth_number(files: RowsByFile) -> None:
    """Raise if the number after a box looks like an angle. Warn if only its author could tell."""
    fifths = {path: [row[4] for row in rows if len(row) == 5] for path, rows in files.items()}
    values = {value for own in fifths.values() for value in own}
    if values <= {0} or values <= {1}:
        return
    where = next(path for path, own in fifths.items() if own)
    advice = (
        "Tools disagree on what an angle means, so export turned boxes by their four corners. "
        "If the boxes are upright, set dataset.rows=boxes."
    )
    are_confidences = all(0 < value <= 1 for value in values)
    # A tracker counts from 1, gives an id once in a frame, and does not keep to round numbers.
    are_ids = (
        all(value >= 1 and value.is_integer() for value in values)
        and all(len(set(own)) == len(own) for own in fifths.values())
        and any(value % 5 for value in values)
    )
    if not are_confidences and not are_ids:
        raise InputError(f"In {where}, the number after each box may be an angle. {advice}")
    if max(values) <= 360:
        meaning = "a confidence" if are_confidences else "a tracker's id"
        warn_once(f"In {where}, the number after each box is taken as {meaning}, not as an angle. {advice}")
