"""The interface of a grouping: the scene that it is given, and the groups that it returns."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Protocol, runtime_checkable

import numpy as np
from torch import Tensor
from torch.nn import functional

from bodhi_exp.core.layers import Layer
from bodhi_exp.grouping.ncp import robust_ranges

Compute = Callable[[], Mapping[str, Tensor]]


def _always_compute(name: str, compute: Compute) -> Mapping[str, Tensor]:
    return compute()


@dataclass(frozen=True)
class Scene:
    """One image's clean layers, from bottom to top, and each vector's own score.

    Args:
        select: Given a layer's index and scores, returns which pass the threshold (Eq. 2).
        stream: Returns this image's random generator.
        remember: Caches, under a name, work that depends on the features alone.
    """

    layers: Sequence[Layer]
    scores: Sequence[Tensor]
    select: Callable[[int, Tensor], Tensor]
    stream: Callable[[], np.random.Generator]
    remember: Callable[[str, Compute], Mapping[str, Tensor]] = _always_compute

    @cached_property
    def unit_vectors(self) -> list[Tensor]:
        """Each layer's vectors at unit length, on which clusters are found and measured (Table II)."""
        return [functional.normalize(layer.values.float(), dim=1) for layer in self.layers]

    @cached_property
    def ranges(self) -> list[Tensor]:
        """For each layer, the robust range of each dimension of its unit vectors, shape (dim,)."""
        entry = self.remember(
            "ranges", lambda: {str(i): robust_ranges(v) for i, v in enumerate(self.unit_vectors)}
        )
        return list(entry.values())


@dataclass(frozen=True)
class Group:
    """One layer's final scores and its sensitive vectors, both of shape (cells,).

    Args:
        links: The share of the group above, mapped down, that this layer's own scores select too (Eq. 5).
    """

    scores: Tensor
    sensitive: Tensor
    links: float = math.nan


@runtime_checkable
class Grouping(Protocol):
    """Anything that divides each layer of an image into sensitive and other vectors."""

    def group(self, scene: Scene) -> list[Group]:
        """Return one group per layer, from bottom to top."""
