"""A policy in front of a model: from an image and a question to what leaves the device."""

import io
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import torch
from PIL import Image, ImageOps
from torch import Tensor

from bodhi_exp.core.errors import require
from bodhi_exp.core.geometry import Grid
from bodhi_exp.data.images import load_image
from bodhi_exp.data.photos import Photo
from bodhi_exp.pruning.base import Policy, Selection, Signals, View
from bodhi_exp.pruning.encoders import Picture, Store, encoded_image
from bodhi_exp.vlm.base import Vlm
from bodhi_exp.vlm.sequences import Prompt, VisualPrefix

_GREY = 128

ImageLike = Photo | Image.Image | str | Path


def _upright_rgb(image: Image.Image) -> Image.Image:
    image = ImageOps.exif_transpose(image)
    if image.mode == "RGB":
        return image
    # By way of a lossless file, so that 16-bit and transparent images are read as their files are.
    file = io.BytesIO()
    image.save(file, "PNG" if image.mode in ("P", "L") else "TIFF")
    return load_image(file.getvalue())


def blank(image: Image.Image, mask: Tensor, grid: Grid) -> Image.Image:
    """Paint grey every pixel that lies even partly in a cell outside `mask`, shape (cells,).

    This precedes any resizing, which would smear dropped pixels into kept cells.
    """
    pixels = np.array(image)
    (height, width), (rows, columns) = pixels.shape[:2], grid
    for row, column in (~mask).reshape(grid).nonzero().tolist():
        top, bottom = row * height // rows, -(-(row + 1) * height // rows)
        left, right = column * width // columns, -(-(column + 1) * width // columns)
        pixels[top:bottom, left:right] = _GREY
    return Image.fromarray(pixels)


@dataclass(frozen=True)
class Pruned:
    """The result for one image and question. Only `prompt` leaves the device.

    Args:
        mask: The cells whose tokens are kept, in raster order, shape (n,).
        sent: `mask`, and the cells that were merged into a kept token.
    """

    prompt: Prompt
    mask: Tensor
    sent: Tensor
    signals: Signals | None = None


@dataclass(frozen=True)
class Pruner:
    """Call it with an image (a path or a PIL image) and a question."""

    policy: Policy
    vlm: Vlm
    store: Store = field(default_factory=Store)
    seed: int = 0

    def __post_init__(self) -> None:
        self.policy.check(self.vlm)

    def view(self, image: ImageLike, question: str) -> View:
        is_text = isinstance(question, str) and question.strip()
        require((is_text, f"question={question!r} is not a question: give some text."))
        if isinstance(image, str | Path):
            image = load_image(image)
        elif not isinstance(image, Photo):
            require(
                (
                    isinstance(image, Image.Image),
                    f"image is a {type(image).__name__}: give a path or a PIL image.",
                )
            )
            image = _upright_rgb(image)
        return View(Picture.of(image), question, self.vlm, self.store, self.seed)

    def __call__(self, image: ImageLike, question: str) -> Pruned:
        view = self.view(image, question)
        return self.apply(view, self.policy.select(view))

    def apply(self, view: View, selection: Selection) -> Pruned:
        """Return what is sent for a given choice of tokens."""
        mask = torch.zeros(self.vlm.token_count, dtype=torch.bool).index_fill(0, selection.kept, True)
        if self.policy.stage == "before":
            blanked = Picture.of(blank(view.picture.load(), mask, self.vlm.grid))
            tokens = encoded_image(self.vlm, view.store, blanked).tokens
        else:
            tokens = view.encoded.tokens
        if selection.mixing is None:
            kept, sent = tokens[selection.kept], mask
        else:
            kept, sent = (selection.mixing @ tokens.float()).to(tokens.dtype), selection.mixing.any(dim=0)
        visual = (
            VisualPrefix(kept, selection.kept, len(mask))
            if self.policy.keep_positions
            else VisualPrefix.of(kept)
        )
        return Pruned(Prompt(visual, view.question), mask, sent, selection.signals)

    def answer(self, image: ImageLike, question: str) -> str:
        """Return the model's answer from the tokens that are kept."""
        return self.vlm.generate([self(image, question).prompt])[0]
