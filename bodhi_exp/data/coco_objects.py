"""The categories and objects in a COCO file, as annotation tools write them.

Polygons and both forms of run-length encoding are decoded, crowds included. A box with a `rotation`, as CVAT writes
it, is turned clockwise about its centre. Roboflow makes the project's name the supercategory of every class, so if
a class has that same name, the concept means only that class.
"""

import math
import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from pycocotools import mask as coco_mask

from bodhi_exp.core.concepts import plain
from bodhi_exp.data.regions import Box, Region, enclosing_box


def identifier(value: Any) -> str:
    """Return an id as text. Exporters write the same one as 7, 7.0 or "7"."""
    return str(value).strip().removesuffix(".0")


@dataclass(frozen=True)
class Categories:
    """The categories of a COCO file, and how they nest.

    Args:
        names: Each category's name, by its id.
        ancestors: Each name's supercategory, that one's own, and so on.
        labels: The kinds of object that were looked for.
        parents: The names that only stand for their children.
    """

    names: dict[str, str]
    ancestors: dict[str, tuple[str, ...]]
    labels: frozenset[str]
    parents: frozenset[str]

    @classmethod
    def of(cls, document: Any) -> "Categories":
        """Read the categories of a COCO file."""
        names, above = dict[str, str](), defaultdict[str, set[str]](set)
        for category in document["categories"]:
            name = plain(str(category["name"]))
            if names.setdefault(identifier(category["id"]), name) != name:
                raise ValueError(f"two categories share the id {category['id']}")
            above[name].add(plain(str(category.get("supercategory") or "none")))
        # Roboflow puts all classes under the project's name. Where that is also a class's, it means the class.
        no_parents = {"none", *(name for name, parents in above.items() if {"none", name} <= parents)}
        ancestors = {}
        for name in above:
            found, pending = set[str](), {name}
            while pending := {p for one in pending for p in above.get(one, ())} - no_parents - found:
                found |= pending
            ancestors[name] = tuple(sorted(found - {name}))
        used = {identifier(record["category_id"]) for record in document.get("annotations") or []}
        owners = {name for key, name in names.items() if key in used}
        parents = frozenset(parent for line in ancestors.values() for parent in line) - owners
        return cls(names, ancestors, frozenset(names.values()) - parents, parents)


def _numbers(values: Sequence[Any]) -> list[float]:
    numbers = [float(value) for value in values]
    if not all(map(math.isfinite, numbers)):
        raise ValueError("a coordinate is not finite")
    return numbers


def _runs(counts: str) -> list[int]:
    """Return the lengths of a compressed RLE's runs. pycocotools does not check that they fill the image."""
    runs: list[int] = []
    value = shift = 0
    for character in counts:  # five bits each, and a sixth that says that more follow
        bits = ord(character) - ord("0")
        value |= (bits & 0x1F) << shift
        shift += 5
        if not bits & 0x20:
            if bits & 0x10:
                value -= 1 << shift
            runs.append(value + runs[-2] if len(runs) > 2 else value)
            value = shift = 0
    return [] if shift else runs


def _outline(segmentation: Any, height: int, width: int) -> list[list[float]] | dict[str, Any] | None:
    """Return the RLE or the polygons that enclose an area, or None if only the box is usable."""
    if not segmentation:
        return None
    if isinstance(segmentation, dict):
        counts = segmentation["counts"]
        if not counts:
            return None
        size = [int(side) for side in segmentation["size"]]
        if isinstance(counts, str) and not re.fullmatch("[0-o]+", counts):
            raise ValueError("its RLE counts are not COCO's: save them with decode(), not with str()")
        runs = _runs(counts) if isinstance(counts, str) else counts
        if size != [height, width] or sum(runs) != height * width or min(runs) < 0:
            raise ValueError(
                f"its RLE mask does not fill its image, which is {width} x {height}: it may be cut short"
            )
        return {"size": size, "counts": counts}
    polygons = segmentation if isinstance(segmentation[0], list) else [segmentation]
    if any(len(polygon) >= 6 and len(polygon) % 2 for polygon in polygons):
        raise ValueError("its polygon has an x without a y: it may be cut short")
    return [_numbers(polygon) for polygon in polygons if len(polygon) >= 6] or None


def _is_empty(outline: Any) -> bool:
    """Tell whether an outline marks nothing, as a placeholder of zeros or points in shares of the image do."""
    if isinstance(outline, list):
        return not any(max(polygon) > 1 and all(enclosing_box(polygon)[2:]) for polygon in outline)
    if isinstance(outline["counts"], list):
        return not any(outline["counts"][1::2])
    return not coco_mask.area(outline)


def _box(values: Sequence[Any]) -> Box:
    if len(values) == 5 and float(values[4]):
        raise ValueError("tools disagree on what a fifth number in its bbox means, so export it as a polygon")
    left, top, width, height = _numbers(values[:4] if len(values) == 5 else values)
    return left + min(width, 0), top + min(height, 0), abs(width), abs(height)  # it may be dragged backwards


def _corners(box: Box, degrees: float) -> list[float]:
    """Return the corners of a box that is turned clockwise about its centre, as CVAT turns it."""
    left, top, width, height = box
    centre = complex(left + width / 2, top + height / 2)
    turn = complex(math.cos(math.radians(degrees)), math.sin(math.radians(degrees)))
    signs = (-1, -1), (1, -1), (1, 1), (-1, 1)
    corners = [centre + turn * complex(x * width, y * height) / 2 for x, y in signs]
    return [round(value, 6) for corner in corners for value in (corner.real, corner.imag)]


def _rotation(record: Any) -> float:
    attributes = record.get("attributes")
    nested = attributes.get("rotation") if isinstance(attributes, dict) else None
    return _numbers([nested or record.get("rotation") or 0])[0] % 360


def _only_repeats(segmentation: Any, box: Box) -> bool:
    """Tell whether a converter has only copied the box's corners into the segmentation."""
    if not isinstance(segmentation, list) or not isinstance(segmentation[0], list):
        return False
    return {round(v, 1) for v in _numbers(segmentation[0])} == {round(v, 1) for v in _corners(box, 0)}


def read_region(record: Any, size: tuple[int, int], categories: Categories, *, outlines: bool) -> Region:
    """Return one object of an image of some width and height, by its box unless `outlines` are wanted."""
    try:
        category = identifier(record["category_id"])
        if category not in categories.names:
            raise ValueError(f"its category {category} is not listed")
        segmentation = record.get("segmentation")
        outline = _outline(segmentation, size[1], size[0]) if outlines else None
        if outline and record.get("bbox") and _is_empty(outline):
            outline = None
        box = _box((record.get("bbox") or [0, 0, 0, 0])[:4] if outline else record["bbox"])
        # A rotated ellipse keeps its angle too, but its mask and its box already show it.
        degrees = _rotation(record)
        if degrees and (not segmentation or _only_repeats(segmentation, box)):
            outline = [_corners(box, degrees)]
            box = enclosing_box(outline[0])
    except (ValueError, TypeError) as error:
        raise ValueError(f"annotation {record.get('id')} is unusable ({error})") from None
    name = categories.names[category]
    return Region(name, box, outline, categories.ancestors[name])
