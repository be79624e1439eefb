"""The interface of a source of sensitivity scores."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol, runtime_checkable

from torch import Tensor

from bodhi_exp.backbones.extractor import Extractor
from bodhi_exp.core.layers import Features
from bodhi_exp.data.photos import Photo


@dataclass(frozen=True)
class Subject:
    """A photograph, its clean features, and the extractor (backbone and cache) that made them."""

    photo: Photo
    features: Features
    extractor: Extractor


@runtime_checkable
class Sensitivity(Protocol):
    """A source of scores for how much each feature vector shows of the concepts to protect."""

    def score(self, subject: Subject, concepts: Sequence[str]) -> list[Tensor]:
        """Return a score from 0 to 1 for every vector of every layer, each of shape (cells,)."""
