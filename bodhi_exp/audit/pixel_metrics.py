"""The paper's two baselines that compare pictures in place of features."""

import math
from typing import Any

import numpy as np
from PIL import Image

_SIFT_SIDE = 320


def _descriptors(image: Image.Image) -> tuple[Any, Any]:
    from skimage.feature import SIFT

    small = image.convert("L")
    small.thumbnail((_SIFT_SIDE, _SIFT_SIDE))
    detector = SIFT(upsampling=1)
    try:
        detector.detect_and_extract(np.asarray(small) / 255)
    except (RuntimeError, IndexError):  # its ways of saying that a picture is too flat or too small
        return np.empty((0, 2)), np.empty((0, 128))
    return detector.keypoints, detector.descriptors


class PictureComparison:
    """Compares perturbed pictures with one clean picture."""

    def __init__(self, clean: Image.Image) -> None:
        self._clean = np.asarray(clean)
        self._points, self._descriptors = _descriptors(clean)

    def squared_error(self, perturbed: Image.Image) -> float:
        """Return the mean over the picture, with values from 0 to 1."""
        from skimage.metrics import mean_squared_error

        return float(mean_squared_error(self._clean, np.asarray(perturbed))) / 255**2

    def lost_keypoints(self, perturbed: Image.Image) -> float:
        """Return the share of SIFT keypoints that are not matched within three pixels of their place."""
        from skimage.feature import match_descriptors

        points, descriptors = _descriptors(perturbed)
        if not len(self._points) or not len(points):
            return 1.0 if len(self._points) else math.nan
        matches = match_descriptors(self._descriptors, descriptors, metric="euclidean", cross_check=True)
        shifts = np.abs(self._points[matches[:, 0]] - points[matches[:, 1]]).max(axis=1)
        return 1 - int((shifts <= 3).sum()) / len(self._points)


def psnr(squared_error: float) -> float:
    """Return the peak signal-to-noise ratio in dB, given the mean squared error of values from 0 to 1."""
    return -10 * math.log10(squared_error) if squared_error else math.inf
