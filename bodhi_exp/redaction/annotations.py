"""Redaction by annotations: the best that any detector could do."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from scipy import ndimage
from torch import Tensor

from bodhi_exp.core.cache import Cache
from bodhi_exp.core.concepts import concept_list
from bodhi_exp.data.photos import Photo, require_annotated
from bodhi_exp.data.pictures import Picture
from bodhi_exp.redaction.base import Redaction


@dataclass(frozen=True, kw_only=True)
class Annotations(Redaction):
    """Blanks a box around each connected piece of the annotated pixels of `concepts`."""

    concepts: str | Sequence[str] = ("person",)

    def check(self, photos: Sequence[Photo]) -> None:
        """Raise if the photographs have no annotations for the concepts."""
        require_annotated(photos, concept_list(self.concepts), "redaction=annotations")

    def find(self, picture: Picture, cache: Cache) -> Tensor:
        mask = picture.annotated(concept_list(self.concepts), "redaction=annotations")
        pieces = ndimage.find_objects(ndimage.label(mask)[0])
        boxes = [[across.start, down.start, across.stop, down.stop] for down, across in pieces]
        return torch.tensor(boxes, dtype=torch.float64).reshape(-1, 4) / torch.tensor(mask.shape[::-1] * 2)
