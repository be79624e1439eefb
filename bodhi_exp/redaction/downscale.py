"""A smaller picture, as a baseline for the other defences."""

from dataclasses import dataclass

import torch
from torch import Tensor

from bodhi_exp.core.cache import Cache
from bodhi_exp.core.constraints import Count
from bodhi_exp.data.pictures import Picture
from bodhi_exp.redaction.base import Redaction


@dataclass(frozen=True, kw_only=True)
class Downscale(Redaction):
    """Shrinks the picture until its longer side has at most `side` pixels, and blanks nothing.

    An encoder with a fixed input enlarges it again, and sends as many tokens as before.
    """

    side: Count = 128

    @property
    def longest_side(self) -> int:
        return self.side

    @property
    def sentence(self) -> str:
        return f"The client shrinks each picture to at most {self.side} pixels a side before the encoder."

    def find(self, picture: Picture, cache: Cache) -> Tensor:
        return torch.empty(0, 4)
