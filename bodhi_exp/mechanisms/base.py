"""The interface of a mechanism, and the site that gives it its random stream."""

from dataclasses import dataclass, field
from typing import Protocol, runtime_checkable

import numpy as np
from torch import Tensor

from bodhi_exp.core.geometry import Grid
from bodhi_exp.core.rows import Shape
from bodhi_exp.core.streams import stream


@dataclass(frozen=True)
class Site:
    """Where noise is being added: to `layer` (counted from 0, of `layers`) of one sample.

    `grid`, `rank` and `shape` tell how the encoder shaped these rows, as in `EncodedImage`. If `sensitive` marks
    some of the rows, a client's mechanism gets only those.
    """

    seed: int
    sample: str
    layer: int = 0
    layers: int = 1
    role: str = "mechanism"
    grid: Grid = (0, 0)
    rank: int = 3
    sensitive: Tensor | None = field(default=None, compare=False)
    shape: Shape = ()

    def stream(self) -> np.random.Generator:
        """Return a fresh generator that depends only on the seed, the role, the sample and the layer."""
        return stream(self.seed, self.role, self.sample, self.layer)


@runtime_checkable
class Mechanism(Protocol):
    """Anything that perturbs feature vectors before they leave the device."""

    def apply(self, values: Tensor, site: Site) -> Tensor:
        """Return a noised copy of vectors of shape (n, dim), drawing only from `site.stream()`."""
