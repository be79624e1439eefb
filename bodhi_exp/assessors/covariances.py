"""Gaussian components as exponential families, so that each EM step is one matrix product.

A vector x becomes its statistics T(x) = [x, second-order terms]. A component's log-density is then
`coefficients @ T(x) + offset`, and its update needs only the weighted mean of T(x).
"""

import math
from typing import Protocol

import torch
from torch import Tensor

LOG_TWO_PI = math.log(2 * math.pi)


class Covariance(Protocol):
    """Means have shape (fits, K, dim); spreads are variances of that shape, or covariance matrices."""

    def statistics(self, x: Tensor, scale: Tensor) -> Tensor:
        """Return T(x / scale), shape (fits, n, terms), for centred x of shape (fits, n, dim)."""

    def natural(self, means: Tensor, spreads: Tensor) -> tuple[Tensor, Tensor]:
        """Return the coefficients (fits, K, terms) and the offsets (fits, K)."""

    def update(self, moments: Tensor, dim: int, floor: float) -> tuple[Tensor, Tensor]:
        """Return the most likely means and spreads, with no variance below `floor`."""

    def units(self, scale: Tensor) -> Tensor:
        """Return what a spread is multiplied by when x is multiplied by `scale`, shape (fits, 1, dim)."""

    def diagonal(self, spreads: Tensor) -> Tensor: ...

    def from_variances(self, variances: Tensor) -> Tensor: ...


class Diagonal:
    def statistics(self, x: Tensor, scale: Tensor) -> Tensor:
        statistics = x.new_empty(*x.shape[:2], 2 * x.shape[2])
        first, second = statistics.chunk(2, dim=2)
        torch.mul(x, scale.reciprocal(), out=first)
        torch.mul(first, first, out=second)
        return statistics

    def natural(self, means: Tensor, spreads: Tensor) -> tuple[Tensor, Tensor]:
        pulls = means / spreads
        offsets = -0.5 * (spreads.log().addcmul_(pulls, means).sum(dim=2) + means.shape[2] * LOG_TWO_PI)
        return torch.cat([pulls, -0.5 / spreads], dim=2), offsets

    def update(self, moments: Tensor, dim: int, floor: float) -> tuple[Tensor, Tensor]:
        means, squares = moments.split(dim, dim=2)
        return means, squares.addcmul(means, means, value=-1).clamp_(min=floor)

    def units(self, scale: Tensor) -> Tensor:
        return scale.square()

    def diagonal(self, spreads: Tensor) -> Tensor:
        return spreads

    def from_variances(self, variances: Tensor) -> Tensor:
        return variances


class Full:
    def statistics(self, x: Tensor, scale: Tensor) -> Tensor:
        x = x / scale
        return torch.cat([x, (x[..., :, None] * x[..., None, :]).flatten(2)], dim=2)

    def natural(self, means: Tensor, spreads: Tensor) -> tuple[Tensor, Tensor]:
        factor = torch.linalg.cholesky(spreads)
        precisions = torch.cholesky_inverse(factor)
        pulls = (precisions @ means[..., None])[..., 0]
        log_determinants = 2 * self.diagonal(factor).log().sum(dim=2)
        offsets = -0.5 * (log_determinants + (pulls * means).sum(dim=2) + means.shape[2] * LOG_TWO_PI)
        return torch.cat([pulls, -0.5 * precisions.flatten(2)], dim=2), offsets

    def update(self, moments: Tensor, dim: int, floor: float) -> tuple[Tensor, Tensor]:
        means = moments[..., :dim]
        spreads = moments[..., dim:].unflatten(2, (dim, dim)) - means[..., :, None] * means[..., None, :]
        margins = spreads - self.from_variances(torch.full_like(means, floor))
        if (singular := torch.linalg.cholesky_ex(margins).info > 0).any():
            values, vectors = torch.linalg.eigh(spreads[singular])
            spreads[singular] = (vectors * values.clamp(min=floor)[:, None, :]) @ vectors.mT
        return means, spreads

    def units(self, scale: Tensor) -> Tensor:
        return scale[..., :, None] * scale[..., None, :]

    def diagonal(self, spreads: Tensor) -> Tensor:
        return spreads.diagonal(dim1=-2, dim2=-1)

    def from_variances(self, variances: Tensor) -> Tensor:
        return torch.diag_embed(variances)


DIAGONAL: Covariance = Diagonal()
COVARIANCES: dict[str, Covariance] = {"diagonal": DIAGONAL, "full": Full()}
