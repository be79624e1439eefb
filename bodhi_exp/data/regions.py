"""Annotated regions of a picture."""

import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray
from pycocotools import mask as coco_mask

from bodhi_exp.core.concepts import plain

Box = tuple[float, float, float, float]  # left, top, width, height, in pixels


def enclosing_box(points: Sequence[float]) -> Box:
    """Return the box around some points, which are given as x, y pairs."""
    across, down = points[::2], points[1::2]
    return min(across), min(down), max(across) - min(across), max(down) - min(down)


def are_shares(boxes: Sequence[Sequence[float]]) -> bool:
    """Tell whether some boxes are in shares of the image. As pixels, they would silently mark nothing."""
    return all(max(box) <= 1 for box in boxes if any(box[2:])) and any(0 < box[2] < 1 for box in boxes)


@dataclass(frozen=True)
class Region:
    """One object: its label, its box, and its outline (COCO polygons or RLE) if it has one.

    Args:
        parents: The wider categories that it also belongs to, as a worker is a person.
    """

    label: str
    box: Box
    outline: Sequence[Sequence[float]] | dict[str, Any] | None = None
    parents: tuple[str, ...] = ()

    def is_any(self, concepts: Collection[str]) -> bool:
        """Tell whether it is one of the concepts, by its own label or by a parent's."""
        return self.label in concepts or any(parent in concepts for parent in self.parents)


@dataclass(frozen=True)
class Annotation:
    """Every object in a picture whose label is among `labels`. Other labels were not looked for.

    Args:
        parents: The categories that own no object, and stand for their children.
    """

    width: int
    height: int
    labels: Collection[str]
    regions: Sequence[Region]
    parents: Collection[str] = ()

    def covers(self, concepts: Collection[str]) -> bool:
        """Tell whether all of the concepts were looked for."""
        return all(concept in self.labels or concept in self.parents for concept in concepts)

    def mask(self, concepts: Sequence[str]) -> NDArray[np.bool_] | None:
        """Return the pixels of any of the concepts, or None if one of them was not looked for."""
        wanted = {plain(concept) for concept in concepts}
        if not self.covers(wanted):
            return None
        mask = np.zeros((self.height, self.width), dtype=bool)
        for region in self.regions:
            if region.is_any(wanted):
                self._paint(mask, region)
        return mask

    def _paint(self, mask: NDArray[np.bool_], region: Region) -> None:
        if region.outline is None:
            left, top, width, height = region.box
            edges = (top, top + height, left, left + width)
            first_row, end_row, first_column, end_column = (max(0, math.floor(e + 0.5)) for e in edges)
            mask[first_row:end_row, first_column:end_column] = True
            return
        encoded = region.outline
        if not isinstance(encoded, dict):
            encoded = coco_mask.merge(coco_mask.frPyObjects(encoded, self.height, self.width))
        elif isinstance(encoded["counts"], list):
            encoded = coco_mask.frPyObjects(encoded, self.height, self.width)
        mask |= coco_mask.decode(encoded).astype(bool)


def are_corners(annotations: Sequence[Annotation]) -> bool:
    """Tell whether the boxes seem to hold a far corner in place of a size. As sizes, they would mark too much."""
    boxes = []
    for one in annotations:
        boxes += [(*region.box, one.width, one.height) for region in one.regions if any(region.box)]
    fit = all(x < w <= width + 1 and y < h <= height + 1 for x, y, w, h, width, height in boxes)
    outside = sum(x + w > width + 1 or y + h > height + 1 for x, y, w, h, width, height in boxes)
    return fit and 4 * outside > len(boxes)
