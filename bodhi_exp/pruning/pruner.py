"""Carrying out a policy: from an image and a question to the tokens that remain."""

from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from bodhi_exp.core.cache import Cache
from bodhi_exp.core.errors import InputError
from bodhi_exp.core.geometry import Grid
from bodhi_exp.data.images import load_image, upright_rgb
from bodhi_exp.data.photos import Photo
from bodhi_exp.data.pictures import Picture
from bodhi_exp.pruning.base import Policy, Rows, Selection, Signals, View
from bodhi_exp.vlm.base import Vlm
from bodhi_exp.vlm.sequences import Prompt, VisualPrefix

_GREY = 128

ImageLike = Photo | Image.Image | str | Path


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
    """The outcome of pruning for one image and question. Only `prompt` goes on to the decoder.

    Args:
        mask: The cells whose tokens are kept, in raster order, shape (n,).
        sent: `mask`, and the cells that were merged into a kept token.
        cells: The cell of each of the prompt's tokens, negative for a class token or an overview's.
    """

    prompt: Prompt
    mask: Tensor
    sent: Tensor
    signals: Signals | None = None
    cells: Tensor = field(kw_only=True)


def _rows(selection: Selection, tokens: Tensor) -> Rows:
    if selection.rows is not None:
        return selection.rows
    if selection.mixing is None:
        return Rows(tokens[selection.kept], selection.kept)
    return Rows((selection.mixing @ tokens.float()).to(tokens.dtype), selection.kept)


def prune(policy: Policy, view: View, selection: Selection | None = None) -> Pruned:
    """Return the tokens that remain under a policy's choice."""
    selection, tokens, grid = selection or policy.select(view), view.encoded.tokens, view.encoded.grid
    mask = torch.zeros(len(tokens), dtype=torch.bool).index_fill(0, selection.kept, True)
    if not mask.all() and len(tokens) != grid[0] * grid[1]:
        advice = "to prune, leave its class tokens out"
        raise InputError(f"The encoder gives {len(tokens)} tokens, which fill no square: {advice}.")
    if policy.stage == "before" and not mask.all():
        tokens = replace(view, picture=Picture.of(blank(view.picture.load(), mask, grid))).encoded.tokens
    rows, sent = _rows(selection, tokens), mask if selection.mixing is None else selection.mixing.any(dim=0)
    is_whole = bool(mask.all()) and selection.rows is None
    overview = view.encoded.overview
    if is_whole and len(overview):
        rows = Rows(torch.cat([overview, rows.tokens]), torch.arange(-len(overview), len(mask)))
    if policy.keep_positions or is_whole:
        # A mask says nothing of the order. A class token comes first, one position before the first cell.
        cells, order = rows.cells.sort()
        visual = VisualPrefix(rows.tokens[order], cells, len(mask), grid)
    else:
        cells, visual = rows.cells, VisualPrefix.of(rows.tokens)
    thinning = policy.thinning(view.vlm.depth) if policy.needs_vlm else None
    return Pruned(Prompt(visual, view.question, thinning), mask, sent, selection.signals, cells=cells)


@dataclass(frozen=True)
class Pruner:
    """A policy in front of a model. Call it with an image (a path or a PIL image) and a question."""

    policy: Policy
    vlm: Vlm
    store: Cache = field(default_factory=Cache)
    seed: int = 0

    def __post_init__(self) -> None:
        self.policy.check(self.vlm)

    def view(self, image: ImageLike, question: str) -> View:
        """Check an image and a question, and return them as a policy's input."""
        if not isinstance(question, str) or not question.strip():
            raise InputError(f"question={question!r} is not a question: give some text.")
        if isinstance(image, str | Path):
            image = load_image(image)
        elif isinstance(image, Image.Image):
            image = upright_rgb(image)
        elif not isinstance(image, Photo):
            raise InputError(f"image is a {type(image).__name__}: give a path or a PIL image.")
        return View(Picture.of(image), question, self.vlm, self.store, self.seed)

    def __call__(self, image: ImageLike, question: str) -> Pruned:
        return prune(self.policy, self.view(image, question))

    def apply(self, view: View, selection: Selection) -> Pruned:
        """Return what remains under a given choice of tokens."""
        return prune(self.policy, view, selection)

    def answer(self, image: ImageLike, question: str) -> str:
        """Return the model's answer from the tokens that are kept."""
        return self.vlm.generate([self(image, question).prompt])[0]
