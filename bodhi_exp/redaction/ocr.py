"""Redaction of text and barcodes, by optical character recognition (OCR).

It stands in for VisShield, whose weights are not published.

A picture is searched in overlapping tiles at its full size, or enlarged if it is small, and then at ever coarser
scales for large print. The barcodes include EAN-13, Code 128, Data Matrix, Aztec and PDF417.
"""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from importlib import metadata
from importlib.util import find_spec

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from bodhi_exp.core.cache import Cache, Entry
from bodhi_exp.core.code import code_digest
from bodhi_exp.core.extras import missing_extra
from bodhi_exp.core.identity import digest
from bodhi_exp.data.photos import Photo
from bodhi_exp.data.pictures import Picture
from bodhi_exp.redaction.base import Redaction
from bodhi_exp.redaction.networks import MODELS
from bodhi_exp.redaction.patterns import narrowed


def _boxes(image: Image.Image, patterns: Sequence[str] | None) -> Entry:
    from bodhi_exp.redaction.barcodes import (
        find_barcodes,  # these two need OpenCV, which comes with the extra
    )
    from bodhi_exp.redaction.text import find_text

    text, barcodes = list(find_text(image)), list(find_barcodes(image))
    found = text + barcodes if patterns is None else narrowed(image, text, barcodes, patterns)
    boxes = np.concatenate([np.zeros((0, 4)), *(rectangle.boxes() for rectangle in found)])
    return {"boxes": torch.from_numpy(boxes / (image.size * 2)).clamp(0, 1)}


def _is_pattern(text: object) -> bool:
    try:
        return isinstance(text, str) and bool(re.compile(text))
    except re.error:
        return False


@dataclass(frozen=True, kw_only=True)
class Ocr(Redaction):
    """Blanks the text that it detects, whether or not it can be read, and barcodes and QR codes.

    Lettering in a scene, such as on a sign or a shirt, can escape it.

    Args:
        patterns: Regular expressions, which ignore case. If given, a line that is read clearly and matches none
            of them is left as it is.
    """

    patterns: Sequence[str] | None = None

    def conditions(self) -> list[tuple[object, str]]:
        if self.patterns is None:
            return []
        if not self.patterns or isinstance(self.patterns, str) or not isinstance(self.patterns, Sequence):
            problem = (
                "redaction.patterns must list a regular expression or more, or be null to blank any text."
            )
            return [(False, problem)]
        return [
            (_is_pattern(p), f"redaction.patterns holds {p}, which is no regular expression in quotes.")
            for p in self.patterns
        ]

    def check(self, photos: Sequence[Photo]) -> None:
        """Raise if the extra is not installed."""
        if not all(map(find_spec, ("rapidocr", "onnxruntime", "cv2"))):
            raise missing_extra("redaction=ocr", "ocr", "RapidOCR, ONNX Runtime or OpenCV is not installed")

    def fingerprint(self) -> str:
        """Return a digest of RapidOCR's version and models, for cache keys."""
        return self._identity

    @cached_property
    def _identity(self) -> str:
        return digest(MODELS, [found.version for found in metadata.distributions(name="rapidocr")])

    def find(self, picture: Picture, cache: Cache) -> Tensor:
        patterns = None if self.patterns is None else list(self.patterns)
        key = digest(self._identity, code_digest(_boxes), patterns, picture.content)
        return cache.fetch("text", key, lambda: _boxes(picture.load(), patterns))["boxes"]
