"""The coordinates in which an attacker looks at tokens."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from bodhi_exp.core.geometry import Grid


def squared_distances(grid: Grid) -> Tensor:
    """Return the squared distance between every two cells, in cells, shape (cells, cells)."""
    places = torch.cartesian_prod(torch.arange(grid[0]), torch.arange(grid[1])).float()
    return (places[:, None] - places).square().sum(dim=-1)


def moments(tokens: Tensor) -> tuple[Tensor, Tensor]:
    """Return each channel's mean and standard deviation. A constant channel gets a small one."""
    spread = tokens.std(dim=0, correction=0)
    return tokens.mean(dim=0), spread.clamp(min=1e-3 * float(spread.mean()) + 1e-12)


@dataclass(frozen=True)
class Space:
    """The leading principal components of standardised tokens.

    Args:
        axes: Shape (width, components), the leading one first.
        deviations: The tokens' spread along each axis, shape (components,).
    """

    mean: Tensor
    axes: Tensor
    deviations: Tensor

    @classmethod
    def of(cls, images: Sequence[Tensor], components: int) -> "Space":
        mean, spread = moments(tokens := torch.cat(list(images)))
        standard = (tokens - mean) / spread
        variances, vectors = torch.linalg.eigh((standard.T @ standard).double() / len(tokens))
        variances, vectors = variances.flip(0)[:components].float(), vectors.flip(1)[:, :components].float()
        return cls(mean, vectors / spread[:, None], variances.clamp(min=1e-6).sqrt())

    def __call__(self, tokens: Tensor) -> Tensor:
        return (tokens - self.mean) @ self.axes
