"""Redaction of private text, by optical character recognition (OCR) and regular expressions.

It stands in for VisShield, whose weights are not published.
"""

import os
import re
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache, cached_property
from importlib import metadata
from importlib.util import find_spec
from pathlib import Path
from typing import Any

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

# Four digits close together, as in a number plate, a telephone number or a date; and an e-mail address.
PATTERNS = (r"(\d\D{0,2}){4}", r"\S@\S")
_MODELS = {
    "Det": "PP-OCRv6_det_small.onnx",
    "Cls": "ch_ppocr_mobile_v2.0_cls_mobile.onnx",
    "Rec": "PP-OCRv6_rec_small.onnx",
}


@cache
def _engine() -> Any:
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    import onnxruntime
    import rapidocr

    onnxruntime.disable_telemetry_events()
    # Given the paths of the models in its own package, it downloads nothing.
    folder = Path(rapidocr.__file__).parent / "models"
    settings: dict[str, Any] = {f"{part}.model_path": str(folder / name) for part, name in _MODELS.items()}
    settings |= {"Global.text_score": 0.0, "Global.log_level": "error"}
    return rapidocr.RapidOCR(
        params=settings | {"EngineConfig.onnxruntime.intra_op_num_threads": torch.get_num_threads()}
    )


def _lines(image: Image.Image) -> tuple[Sequence[str], Tensor]:
    found = _engine()(image, use_cls=False)
    lines = getattr(found, "txts", None) or ()
    return lines, torch.as_tensor(found.boxes if lines else []).reshape(-1, 4, 2) / torch.tensor(image.size)


def _read(image: Image.Image) -> Entry:
    """Return a box around each line of text, and the lines as UTF-8.

    It reads both ways up, since RapidOCR's own guess sometimes turns a legible line over.
    """
    (lines, corners), (turned_lines, turned) = _lines(image), _lines(image.rotate(180))
    corners = torch.cat([corners, 1 - turned])
    text = torch.tensor(list("\n".join([*lines, *turned_lines]).encode()), dtype=torch.uint8)
    return {"boxes": torch.cat([corners.amin(dim=1), corners.amax(dim=1)], dim=1), "text": text}


def _is_pattern(text: str) -> bool:
    try:
        return bool(re.compile(text))
    except re.error:
        return False


@dataclass(frozen=True, kw_only=True)
class Ocr(Redaction):
    """Blanks each line of text that matches one of `patterns`: regular expressions, which ignore case."""

    patterns: Sequence[str] = PATTERNS

    def conditions(self) -> list[tuple[object, str]]:
        return [
            *super().conditions(),
            (
                self.patterns and not isinstance(self.patterns, str),
                "redaction.patterns must list a regular expression or more: ['.'] blanks all text.",
            ),
            *(
                (_is_pattern(p), f"redaction.patterns holds {p}, which is no regular expression.")
                for p in self.patterns
            ),
        ]

    def check(self, photos: Sequence[Photo]) -> None:
        """Raise if RapidOCR is not installed."""
        if not (find_spec("rapidocr") and find_spec("onnxruntime")):
            raise missing_extra("redaction=ocr", "ocr", "RapidOCR or ONNX Runtime is not installed")

    def fingerprint(self) -> str:
        """Return a digest of RapidOCR's version and models, for cache keys."""
        return self._identity

    @cached_property
    def _identity(self) -> str:
        return digest(_MODELS, [found.version for found in metadata.distributions(name="rapidocr")])

    @cached_property
    def _code(self) -> str:
        return code_digest(_read)

    def find(self, picture: Picture, cache: Cache) -> Tensor:
        key = digest(self._identity, self._code, picture.content)
        found = cache.fetch("text", key, lambda: _read(picture.load()))
        lines = bytes(found["text"].tolist()).decode().split("\n")[: len(found["boxes"])]
        private = [any(re.search(p, line, re.IGNORECASE) for p in self.patterns) for line in lines]
        return found["boxes"][torch.tensor(private, dtype=torch.bool)]
