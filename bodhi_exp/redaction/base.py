"""The interface of a redaction. It blanks boxes, since a mask would leave the outline of what it hides."""

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import torch
import xxhash
from numpy.typing import NDArray
from PIL import Image
from torch import Tensor

from bodhi_exp.core.cache import Cache
from bodhi_exp.core.constraints import Checked, Share
from bodhi_exp.core.errors import require
from bodhi_exp.core.identity import name_of
from bodhi_exp.data.photos import Photo
from bodhi_exp.data.pictures import Picture
from bodhi_exp.data.vqa.content import pixel_digest

_GREY = 128


def painted(boxes: Tensor, size: tuple[int, int]) -> NDArray[np.bool_]:
    """Return a mask of shape `size` (rows, columns), true wherever one of the boxes even partly lies."""
    marked = np.zeros(size, dtype=bool)
    for left, top, right, bottom in (boxes.double().clamp(0, 1) * torch.tensor(size[::-1] * 2)).tolist():
        marked[math.floor(top) : math.ceil(bottom), math.floor(left) : math.ceil(right)] = True
    return marked


@dataclass(frozen=True, kw_only=True)
class Redaction(Checked, ABC):
    """Finds sensitive boxes in an image and paints them grey. A subclass gives `find`.

    Args:
        margin: Each box grows by this share of the image's side, in every direction.
    """

    margin: Share = 0.01

    @property
    def label(self) -> str:
        """The redaction's name in a table."""
        return type(self).__name__.lower()

    @property
    def longest_side(self) -> int | None:
        """The size in pixels to which the picture is then shrunk, if it is."""
        return None

    @property
    def sentence(self) -> str:
        """What the redaction does, for a report."""
        return f"The client blanks the boxes from {self.label} before the encoder."

    def check(self, photos: Sequence[Photo]) -> None:
        """Raise if the redaction cannot serve these photographs. No model is loaded."""

    @abstractmethod
    def find(self, picture: Picture, cache: Cache) -> Tensor:
        """Return each box's left, top, right and bottom, as shares of the image's sides: shape (n, 4)."""

    def boxes(self, picture: Picture, cache: Cache) -> Tensor:
        """Return the boxes from `find`, checked and grown by the margin, shape (n, 4)."""
        found = torch.as_tensor(self.find(picture, cache), dtype=torch.float64).reshape(-1, 4).cpu()
        # Boxes in pixels would otherwise fall outside the image, and leave it whole without a word.
        usable = ((found >= -1) & (found <= 2)).all() and (found[:, 2:] >= found[:, :2]).all()
        require((usable, f"{name_of(self)} must find left, top, right and bottom, as shares from 0 to 1."))
        return found + self.margin * torch.tensor([-1, -1, 1, 1])

    @cached_property
    def _digests(self) -> dict[tuple[str, str], str]:
        return {}

    def applied(self, picture: Picture, cache: Cache) -> Picture:
        """Return the picture with its boxes blanked, and shrunk to any `longest_side`.

        Its digest is that of the new pixels, so no random draw depends on what was blanked.
        """
        boxes = self.boxes(picture, cache)

        def load() -> Image.Image:
            pixels = np.array(picture.load())
            pixels[painted(boxes, (pixels.shape[0], pixels.shape[1]))] = _GREY
            image = Image.fromarray(pixels)
            if side := self.longest_side:
                image.thumbnail((side, side), Image.Resampling.LANCZOS, reducing_gap=None)
            return image

        key = picture.content, xxhash.xxh3_128_hexdigest(boxes.numpy().tobytes())
        if key not in self._digests:
            self._digests[key] = pixel_digest(load())
        return replace(picture, content=self._digests[key], load=load, scene=picture.origin)


@dataclass(frozen=True, kw_only=True)
class Several(Redaction):
    """Blanks the boxes of two redactions, each with its own margin. Nest it to combine more."""

    first: Redaction
    second: Redaction
    margin: float = 0.0

    @property
    def label(self) -> str:
        return f"{self.first.label} + {self.second.label}"

    @property
    def longest_side(self) -> int | None:
        return min(filter(None, (self.first.longest_side, self.second.longest_side)), default=None)

    @property
    def sentence(self) -> str:
        return f"{self.first.sentence} {self.second.sentence}" if self.longest_side else super().sentence

    def check(self, photos: Sequence[Photo]) -> None:
        self.first.check(photos)
        self.second.check(photos)

    def find(self, picture: Picture, cache: Cache) -> Tensor:
        return torch.cat([self.first.boxes(picture, cache), self.second.boxes(picture, cache)])
