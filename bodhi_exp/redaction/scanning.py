"""Searching a picture of any size for things of any size: at several scales, and a tile at a time."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import product

import cv2
import numpy as np
from numpy.typing import NDArray
from PIL import Image

from bodhi_exp.redaction.rectangles import Rectangle

# From a tile's pixels to a score from 0 to 1 for each of them.
TileScorer = Callable[[NDArray[np.uint8]], NDArray[np.float32]]

_TILE, _OVERLAP = 1280, 128
_ENLARGED_PIXELS = 2_000_000
_COARSEST_SIDE = 48


@dataclass(frozen=True)
class Patch:
    """Connected pixels that score highly.

    Args:
        rectangle: The smallest that holds them, in the pixels of the whole picture.
        score: Their mean score.
        fill: The share of the rectangle that they take up.
    """

    rectangle: Rectangle
    score: float
    fill: float


def scales(size: tuple[int, int], step: float) -> Iterator[float]:
    """Yield falling scales for a picture. The first is never below 1, and enlarges a small picture's print."""
    most = 4 if min(size) < _COARSEST_SIDE else 2
    scale = min(max(math.sqrt(_ENLARGED_PIXELS / math.prod(size)), 1), most)
    yield scale
    while scale * max(size) > _COARSEST_SIDE:
        scale /= step
        yield scale


def _spans(length: int) -> list[slice]:
    """Divide a side into equal stretches that overlap."""
    count = max(1, math.ceil((length - _OVERLAP) / (_TILE - _OVERLAP)))
    stride = math.ceil((length - _OVERLAP) / count)
    return [slice(n * stride, (n + 1) * stride + _OVERLAP) for n in range(count)]


def _scores(pixels: NDArray[np.uint8], scorer: TileScorer) -> NDArray[np.uint8]:
    """Return each pixel's highest score in any tile, from 0 to 255."""
    scores = np.zeros(pixels.shape[:2], dtype=np.uint8)
    for place in product(*map(_spans, scores.shape)):
        tile = pixels[place]
        if (tile != tile[0, 0]).any():
            scores[place] = np.maximum(scores[place], 255 * scorer(tile))
    return scores


def patches(image: Image.Image, scale: float, scorer: TileScorer, threshold: float) -> Iterator[Patch]:
    """Yield the patches that score over a threshold in the picture at one scale.

    The tiles' scores are put together first, so a patch that crosses tiles stays whole.
    """
    width, height = (max(1, round(scale * side)) for side in image.size)
    scores = _scores(np.asarray(image.resize((width, height), Image.Resampling.BICUBIC)), scorer)
    marked = (scores > 255 * threshold).astype(np.uint8)
    _, labels, bounds, _ = cv2.connectedComponentsWithStats(marked)
    for label, (left, top, across, down, count) in enumerate(bounds[1:].tolist(), start=1):
        rows, columns = np.nonzero(labels[top : top + down, left : left + across] == label)
        rows, columns = rows + top, columns + left
        centres = (np.stack([columns, rows], axis=1) + 0.5) * [image.width / width, image.height / height]
        (x, y), (length, breadth), angle = cv2.minAreaRect(centres.astype(np.float32))
        rectangle = Rectangle(x, y, length, breadth, angle).grown(0.5 / scale)
        if breadth > length:
            rectangle = rectangle.facing(angle + 90)
        yield Patch(rectangle, scores[rows, columns].mean() / 255, count / (rectangle.area * scale**2))
