"""Pruning by annotations: the best that any sensitivity score could do."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import torch
from torch.nn import functional

from bodhi_exp.core.concepts import concept_list
from bodhi_exp.core.constraints import CountOrZero
from bodhi_exp.core.geometry import coverage
from bodhi_exp.data.photos import Photo, require_annotated
from bodhi_exp.pruning.base import Policy, Selection, View


@dataclass(frozen=True, kw_only=True)
class Annotated(Policy):
    """Drops every token whose cell holds an annotated pixel of `concepts`, and no other.

    Args:
        margin: Also drop the cells that lie within this many cells of those.
        min_tokens: If fewer would remain, the least covered ones are kept too.
    """

    concepts: str | Sequence[str] = ("person",)
    margin: CountOrZero = 0
    min_tokens: int = 1

    @property
    def label(self) -> str:
        return "annotations"

    def check_photos(self, photos: Sequence[Photo]) -> None:
        require_annotated(photos, concept_list(self.concepts), "pruning=annotations")

    def select(self, view: View) -> Selection:
        mask = view.picture.annotated(concept_list(self.concepts), "pruning=annotations")
        grid = view.encoded.grid
        # Adaptive pooling counts a pixel in every cell that it lies partly in, however small its share.
        touched = functional.adaptive_max_pool2d(torch.from_numpy(mask)[None].float(), grid)
        near = functional.max_pool2d(touched, 2 * self.margin + 1, 1, self.margin).flatten()
        count = max(int((near == 0).sum()), self.min_tokens)
        return Selection(torch.argsort(coverage(mask, grid) + near, stable=True)[:count].sort().values)

    def keeping(self, share: float) -> Self:
        return self
