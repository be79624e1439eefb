"""A user's own module or function as a backbone."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor, nn

from bodhi_exp.backbones.base import Backbone
from bodhi_exp.core.devices import choose_device
from bodhi_exp.core.errors import at_least, require
from bodhi_exp.core.geometry import render
from bodhi_exp.core.layers import Features, Layer
from bodhi_exp.core.rows import as_output, to_rows
from bodhi_exp.core.streams import seeded_globally, stream
from bodhi_exp.core.tensorfile import tensor_digest
from bodhi_exp.data.vqa.content import pixel_digest

# The extras that hold the tokens before the grid, and the rank of the module's own output.
LEADING, RANK = "leading_tokens", "output_rank"


@contextmanager
def _evaluating(module: object) -> Iterator[None]:
    """Batch norms would otherwise learn from the images, and the user's model would not be as it was."""
    modes = {part: part.training for part in module.modules()} if isinstance(module, nn.Module) else {}
    try:
        for part in modes:
            part.training = False
        yield
    finally:
        for part, mode in modes.items():
            part.training = mode


def as_features(output: Tensor, owner: str) -> Features:
    """Return one image's (C, h, w), (tokens, dim) or (dim,) as a single layer."""
    rows, grid = to_rows(output.detach().cpu())
    require(
        (rows.double().isfinite().all(), f"{owner} gives NaN or infinity: check its weights and its input.")
    )
    leading = len(rows) - grid[0] * grid[1]
    extras = {LEADING: rows[:leading].clone(), RANK: torch.tensor(min(output.ndim + 1, 4))}
    return Features([Layer("output", grid, rows[leading:].clone())], extras)


@dataclass(frozen=True, eq=False)
class PlainBackbone:
    """A user's module or function as a backbone of one layer.

    It takes a batch (B, 3, size, size) in [0, 1], and gives (B, C, h, w), (B, tokens, dim) or (B, dim).
    """

    module: Callable[[Tensor], Any]
    size: int = 224
    device: str = field(default="auto", compare=False)

    def __post_init__(self) -> None:
        require(
            (
                callable(self.module),
                f"The encoder is a {type(self.module).__name__}: give a module or a function.",
            ),
            at_least("size", self.size, 1),
        )

    @cached_property
    def _probe(self) -> str:
        pixels = stream(0, "probe").integers(256, size=(self.size, self.size, 3), dtype=np.uint8)
        return tensor_digest(values=self.encode([Image.fromarray(pixels)])[0].layers[0].values)

    def fingerprint(self) -> str:
        """Return a digest of the output for a fixed image, as a function can keep its weights anywhere."""
        return self._probe

    @torch.no_grad()
    def encode(self, images: Sequence[Image.Image]) -> list[Features]:
        """Return each image's features. Each goes in alone, under its own seed, so none affects another."""
        device, dtype, found = choose_device(self.device), torch.float32, []
        if isinstance(self.module, nn.Module):
            weights = (p.dtype for p in self.module.to(device).parameters() if p.is_floating_point())
            dtype = next(weights, dtype)
        for image in images:
            pixels = (render(image, (self.size, self.size))[None] / 255).contiguous().to(device, dtype)
            with _evaluating(self.module), seeded_globally(stream(0, "encoder", pixel_digest(image))):
                output = as_output(self.module(pixels), "The encoder")
            found.append(as_features(output[0] if len(output) == 1 else output, "The encoder"))
        return found


def as_backbone(component: Any, device: torch.device) -> Backbone:
    """Return a backbone as it is, and a plain module or function as one."""
    return component if isinstance(component, Backbone) else PlainBackbone(component, device=str(device))
