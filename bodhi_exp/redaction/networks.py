"""The two networks of PaddleOCR that come with RapidOCR: one marks text, and the other reads a line of it."""

from dataclasses import dataclass
from functools import cache
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image, ImageDraw

from bodhi_exp.core.extras import onnx_runtime
from bodhi_exp.redaction.rectangles import Rectangle

MODELS = {
    "Det": "PP-OCRv6_det_small.onnx",
    "Cls": "ch_ppocr_mobile_v2.0_cls_mobile.onnx",  # unused, but stored runs' fingerprints include its name
    "Rec": "PP-OCRv6_rec_small.onnx",
}
_STRIDE = 32  # the detector takes multiples of it
_BORDER = 16
_LINE_HEIGHT = 48
_LONGEST_LINE = 200  # in heights. The reader's memory grows with the square of it


@dataclass(frozen=True)
class LineReading:
    """The text along a rectangle, read in the direction of its length, and the confidence in each character."""

    rectangle: Rectangle
    text: str
    confidences: tuple[float, ...]


@cache
def _session(part: str) -> Any:
    onnxruntime = onnx_runtime(MODELS[part])
    package = find_spec("rapidocr")
    assert package is not None and package.origin is not None
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    options.enable_cpu_mem_arena = False  # it would hold on to the largest tile's memory
    file = Path(package.origin).parent / "models" / MODELS[part]
    return onnxruntime.InferenceSession(file, options, providers=["CPUExecutionProvider"])


@cache
def _alphabet() -> list[str]:
    """Return the reader's classes. The first stands for no character."""
    return ["", *_session("Rec").get_modelmeta().custom_metadata_map["character"].splitlines(), " "]


def _run(part: str, pixels: NDArray[np.uint8]) -> NDArray[np.float32]:
    bgr = pixels[..., ::-1].transpose(2, 0, 1).astype(np.float32)
    return np.asarray(_session(part).run(None, {"x": bgr[None] / 127.5 - 1})[0][0])


def text_scores(pixels: NDArray[np.uint8], ground: int | None = None) -> NDArray[np.float32]:
    """Return for each pixel the chance that it lies along the middle of a line of text.

    Args:
        pixels: RGB, shape (rows, columns, 3).
        ground: The grey of the border that text at the picture's edge needs. By default the edge is repeated.
    """
    rows, columns, _ = pixels.shape
    right = max(-columns % _STRIDE, 3 * _STRIDE - columns)
    border = [(_BORDER, _BORDER + -rows % _STRIDE), (_BORDER, _BORDER + right), (0, 0)]
    padded = (
        np.pad(pixels, border, "edge") if ground is None else np.pad(pixels, border, constant_values=ground)
    )
    # The detector expects some text. Given none, it takes the whole picture for a letter, so it is given some.
    caption = Image.new("RGB", (padded.shape[1], _STRIDE), "white")
    ImageDraw.Draw(caption).text((8, 6), "Sample text 0123", "black", font_size=18)
    scores = _run("Det", np.concatenate([padded, np.asarray(caption)]))[0]
    return np.asarray(scores[_BORDER : _BORDER + rows, _BORDER : _BORDER + columns])


def _read(image: Image.Image, rectangle: Rectangle) -> LineReading:
    if rectangle.length > _LONGEST_LINE * rectangle.height:
        return LineReading(rectangle, "", ())
    pixels = rectangle.cut(image, _LINE_HEIGHT)
    missing = max(0, 2 * _LINE_HEIGHT - pixels.shape[1])
    chances = _run("Rec", np.pad(pixels, [(0, 0), (0, missing), (0, 0)], constant_values=128))
    best = chances.argmax(axis=1)
    starts = (best > 0) & (np.diff(best, prepend=0) != 0)  # greedy decoding of CTC
    text = "".join(_alphabet()[index] for index in best[starts])
    return LineReading(rectangle, text, tuple(chances.max(axis=1)[starts].tolist()))


def readings(image: Image.Image, rectangle: Rectangle) -> list[LineReading]:
    """Read a line both ways up, and what may be a single character, whose shape gives no direction, four ways."""
    angles = [rectangle.angle, rectangle.angle + 180]
    if rectangle.length < 2 * rectangle.height:
        angles = [0, 90, 180, 270, *(angles if 10 < rectangle.angle % 90 < 80 else [])]
    return [_read(image, rectangle.facing(angle)) for angle in angles]
