"""Finding barcodes, in bars or in squares, by their texture. None is decoded, so a damaged one is found too."""

import math
from collections.abc import Iterator
from dataclasses import replace

import cv2
import numpy as np
from numpy.typing import NDArray
from PIL import Image

from bodhi_exp.redaction.rectangles import Rectangle
from bodhi_exp.redaction.scanning import Patch, patches, scales

# Lengths are in the pixels of the scale at which a code's narrowest bar or square is about 3 wide.
# The thresholds were chosen on COCO train2017 and on made-up codes.
_WINDOW = 28
_TWO_TONES = 0.85  # two levels in equal parts give 1, a sine wave 0.9, and Gaussian noise 0.8
_LEAST_SIDE = 20


def _gradient(grey: NDArray[np.float32]) -> NDArray[np.complex64]:
    return np.asarray((cv2.Scharr(grey, -1, 1, 0) + 1j * cv2.Scharr(grey, -1, 0, 1)) / 32)


def _mean(values: NDArray[np.float32]) -> NDArray[np.float32]:
    return np.asarray(cv2.blur(values, (_WINDOW, _WINDOW), borderType=cv2.BORDER_REPLICATE))


def _two_tone_scores(pixels: NDArray[np.uint8]) -> NDArray[np.float32]:
    """Return the ratio of mean to root-mean-square deviation around each pixel, or 0 where edges are few or faint."""
    grey = pixels.astype(np.float32)
    detail = grey - _mean(grey)
    spread = np.sqrt(np.abs(_mean(np.square(detail)))) + 0.01
    is_busy = (spread > 6) & (_mean(np.abs(_gradient(grey))) > 0.33 * spread)
    return np.where(is_busy, np.minimum(_mean(np.abs(detail)) / spread, 1), 0)


def _stands_alone(grey: Image.Image, patch: Patch, scale: float) -> bool:
    """Tell whether a patch has a plain margin all round, as codes are printed with."""
    surroundings = patch.rectangle.grown(_WINDOW / 2 / scale)
    pixels = surroundings.cut(grey, min(round(scale * surroundings.height), 512))[..., 0]
    rim = np.concatenate([pixels[0], pixels[-1], pixels[:, 0], pixels[:, -1]])
    return bool(np.subtract(*np.percentile(rim, [90, 10])) < 0.25 * pixels.std())


def _alignment(pixels: NDArray[np.uint8]) -> tuple[float, float]:
    """Return how far the edges are parallel, and how far they are parallel or at right angles, each from 0 to 1."""
    gradient = _gradient(np.asarray(cv2.GaussianBlur(pixels.astype(np.float32), (0, 0), 1)))
    energy = np.square(np.abs(gradient)) + 1e-6
    # Doubling the edges' angles makes opposite ones agree, and doubling again those at right angles.
    return abs((gradient**2).sum()) / energy.sum(), abs((gradient**4 / energy).sum()) / energy.sum()


def _is_code(grey: Image.Image, patch: Patch, scale: float) -> bool:
    """Tell a code from foliage, windows and the like, which also have two tones in places."""
    side = math.sqrt(patch.fill * patch.rectangle.area) * scale
    if side < _LEAST_SIDE:
        return False
    pixels = patch.rectangle.cut(grey, min(round(2 * scale * patch.rectangle.height), 1024))[..., 0]
    is_light = cv2.threshold(pixels, 0, 1, cv2.THRESH_OTSU)[1]
    crossings = max(np.count_nonzero(np.diff(is_light, axis=axis), axis=axis).mean() for axis in (0, 1))
    if crossings < 4:
        return False
    if _stands_alone(grey, patch, scale):
        return True
    # Outside a code, the two tones vary from place to place.
    if np.corrcoef(pixels.ravel(), is_light.ravel())[0, 1] ** 2 < 0.7:
        return False
    parallel, square = _alignment(pixels)
    is_crisp = patch.score > 0.91 and crossings > 6
    is_bars = square > 0.5 and crossings > 14 and patch.score > 0.885 and side > 48
    is_squares = parallel < 0.15 and square > 0.3 and patch.fill > 0.65 and (side > 40 or patch.score > 0.89)
    return bool(is_crisp or is_bars or is_squares)


def find_barcodes(image: Image.Image) -> Iterator[Rectangle]:
    """Yield a rectangle around each barcode or QR code. Most are found at several scales."""
    grey = image.convert("L")
    for scale in scales(image.size, step=math.sqrt(2)):
        for patch in patches(grey, scale, _two_tone_scores, _TWO_TONES):
            if _is_code(grey, patch, scale):
                code = patch.rectangle.grown(_WINDOW / 2 / scale)
                # The wide bars at a code's ends have too few edges to be marked.
                if code.length > 2 * code.height:
                    code = replace(code, length=code.length + 2 * _WINDOW / scale)
                yield code
