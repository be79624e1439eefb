"""Finding whatever looks like text, whether or not it can be read."""

from collections.abc import Iterator
from dataclasses import dataclass

import cv2
import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageDraw
from scipy import ndimage

from bodhi_exp.redaction.networks import LineReading, readings, text_scores
from bodhi_exp.redaction.rectangles import Rectangle
from bodhi_exp.redaction.scanning import patches, scales

# This file's thresholds were chosen on COCO train2017 and on made-up text. A miss costs more than a false alarm.
_THRESHOLD = 0.1
_SMALL_SHARE = 0.02  # of the picture
_UNCLIP = 1.6  # RapidOCR's ratio
_NEIGHBOURHOOD = (49, 49)
_GREY = 128
_SHARP_HEIGHT = 20  # in the detector's pixels. It outlines a lower line loosely
_ROWS = 96  # of the copy in which a line is examined


@dataclass(frozen=True)
class _Find:
    """What the detector takes for a line of text, with its score and the scale at which it saw the picture."""

    line: Rectangle
    score: float
    scale: float
    at_first_look: bool


def _second_look(pixels: NDArray[np.uint8]) -> NDArray[np.float32]:
    """Score a tile with its contrast evened out and on its side, which brings out faint and upright lines."""
    detail = pixels.astype(np.float32)
    detail -= cv2.blur(detail, _NEIGHBOURHOOD)
    spread = np.sqrt(np.abs(cv2.blur(np.square(detail).mean(axis=2), _NEIGHBOURHOOD)))
    evened = _GREY + 45 * detail / (spread[..., None] + 2)
    return np.rot90(text_scores(np.rot90(evened.clip(0, 255).astype(np.uint8)), _GREY), -1)


def _two_colour_share(pixels: NDArray[np.uint8]) -> float:
    """Return the share of the pixels that are close to one of two colours, as ink and paper are."""
    colours = pixels.reshape(-1, 3) - pixels.mean(axis=(0, 1))
    levels = colours @ np.linalg.eigh(colours.T @ colours).eigenvectors[:, -1]
    is_ink = levels > np.percentile(levels, [1, 99]).mean()
    if is_ink.all() or not is_ink.any():
        return 0
    pair = np.stack([np.median(colours[is_ink], axis=0), np.median(colours[~is_ink], axis=0)])
    distances = np.linalg.norm(colours[:, None] - pair, axis=2).min(axis=1)
    return float((distances < 0.15 * np.linalg.norm(pair[0] - pair[1])).mean())


def _sure_characters(reading: LineReading) -> int:
    read = zip(reading.text, reading.confidences, strict=True)
    return sum(character.isalnum() and confidence > 0.97 for character, confidence in read)


def _is_text(image: Image.Image, find: _Find) -> bool:
    """Tell whether to believe the detector. It takes some objects for letters, so a large find needs a second sign."""
    line, side = find.line, find.scale * max(image.size)
    share, shape = line.area / (image.width * image.height), line.length / line.height
    if share < _SMALL_SHARE:
        return True
    # In a thumbnail, or with its contrast evened out, a whole scene often passes for a letter or a word.
    is_sharp = find.at_first_look and side > 100
    may_be_scene = not is_sharp and share > 0.1 and min(image.size) >= 32
    is_long = (shape > 2 and find.score > 0.6) or (shape > 1.5 and find.score > 0.85)
    if is_long and not may_be_scene:
        return True
    two_colours = _two_colour_share(line.cut(image, _ROWS))
    is_plain = two_colours > (0.85 if may_be_scene else 0.45)
    if two_colours > 0.93 or (is_plain and is_sharp and find.score > 0.55 and side > 256):
        return True
    needed = 1 if is_plain else 2  # a cup or a wheel is read as one letter
    return any(_sure_characters(reading) >= needed for reading in readings(image, line))


def _adds_nothing(image: Image.Image, found: Image.Image, find: _Find) -> bool:
    """Tell whether a find is only a looser view of what a finer scale has found, which the mask `found` marks."""
    line = find.line
    rows = max(2, min(round(line.height), _ROWS))
    is_found = line.cut(found, rows)[..., 0] > 0
    if not is_found.any():
        return False
    end = min(rows // 2, is_found.shape[1] // 4)
    if line.height * find.scale < _SHARP_HEIGHT and is_found[rows // 2, end : -end or None].mean() > 0.9:
        return True
    edges = ndimage.morphological_gradient(line.cut(image, rows), size=(2, 2, 1)).max(axis=2)
    return bool(edges[~is_found].max(initial=0) < 0.1 * edges.max())


def _finds(image: Image.Image, scale: float) -> Iterator[_Find]:
    for scorer, least_score in [(text_scores, 0.2), (_second_look, 0.45)]:
        for patch in patches(image, scale, scorer, _THRESHOLD):
            if patch.score > least_score:
                # The detector marks a line shrunk by a distance that follows from its area and perimeter.
                core = patch.rectangle
                line = core.grown(_UNCLIP * core.area / (2 * (core.length + core.height)))
                yield _Find(line, patch.score, scale, at_first_look=scorer is text_scores)


def find_text(image: Image.Image) -> Iterator[Rectangle]:
    """Yield a rectangle around each line of text, from the finest scale to the coarsest. Some are found twice."""
    found = Image.new("L", image.size)
    for scale in scales(image.size, step=2):
        new = [find for find in _finds(image, scale) if not _adds_nothing(image, found, find)]
        for find in new:
            if _is_text(image, find):
                ImageDraw.Draw(found).polygon(find.line.corners(), 255)
                yield find.line
