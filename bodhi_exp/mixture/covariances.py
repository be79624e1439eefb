"""Gaussian components as exponential families, so that each EM step is one matrix product.

A vector x becomes its statistics T(x) = [x, second-order terms]. A component's log-density is then
`coefficients @ T(x) + offset`, and its update needs only the weighted mean of T(x).
"""

import math
from typing import Protocol

from bodhi_exp.core.arrays import Array, library

LOG_TWO_PI = math.log(2 * math.pi)


class Covariance(Protocol):
    """The form of a mixture's covariances, as the operations that EM needs of it.

    Means have shape (fits, K, dim); spreads are variances of that shape, or covariance matrices.
    """

    def statistics(self, x: Array, scale: Array) -> Array:
        """Return T(x / scale), shape (fits, n, terms), for centred x of shape (fits, n, dim)."""

    def natural(self, means: Array, spreads: Array) -> tuple[Array, Array]:
        """Return the coefficients (fits, K, terms) and the offsets (fits, K)."""

    def update(self, moments: Array, dim: int, floor: float) -> tuple[Array, Array]:
        """Return the most likely means and spreads, with no variance below `floor`."""

    def units(self, scale: Array) -> Array:
        """Return what a spread is multiplied by when x is multiplied by `scale`, shape (fits, 1, dim)."""

    def diagonal(self, spreads: Array) -> Array:
        """Return each dimension's variance, shape (fits, K, dim)."""

    def from_variances(self, variances: Array) -> Array:
        """Return the spreads of independent dimensions with these variances, of shape (..., dim)."""


class Diagonal(Covariance):
    """Components whose dimensions are independent. Spreads have shape (fits, K, dim)."""

    def statistics(self, x: Array, scale: Array) -> Array:
        xp, (fits, n, dim) = library(x), x.shape
        # Each term's values lie together, which BLAS scores several times as fast.
        statistics = xp.empty((fits, 2 * dim, n), dtype=x.dtype, device=x.device).mT
        first = xp.multiply(x, 1 / scale, out=statistics[..., :dim])
        xp.square(first, out=statistics[..., dim:])
        return statistics

    def natural(self, means: Array, spreads: Array) -> tuple[Array, Array]:
        xp, pulls = library(means), means / spreads
        offsets = -0.5 * ((xp.log(spreads) + pulls * means).sum(axis=2) + means.shape[2] * LOG_TWO_PI)
        return xp.concatenate([pulls, -0.5 / spreads], axis=2), offsets

    def update(self, moments: Array, dim: int, floor: float) -> tuple[Array, Array]:
        means = moments[..., :dim]
        return means, (moments[..., dim:] - means * means).clip(min=floor)

    def units(self, scale: Array) -> Array:
        return scale * scale

    def diagonal(self, spreads: Array) -> Array:
        return spreads

    def from_variances(self, variances: Array) -> Array:
        return variances


def _outer(x: Array) -> Array:
    return x[..., :, None] * x[..., None, :]


class Full(Covariance):
    """Components with a whole covariance matrix. Spreads have shape (fits, K, dim, dim)."""

    def statistics(self, x: Array, scale: Array) -> Array:
        x = x / scale
        return library(x).concatenate([x, _outer(x).reshape(*x.shape[:2], -1)], axis=2)

    def natural(self, means: Array, spreads: Array) -> tuple[Array, Array]:
        xp = library(means)
        precisions = xp.linalg.inv(spreads)
        pulls = (precisions @ means[..., None])[..., 0]
        offsets = -0.5 * (
            xp.linalg.slogdet(spreads)[1] + (pulls * means).sum(axis=2) + means.shape[2] * LOG_TWO_PI
        )
        return xp.concatenate([pulls, -0.5 * precisions.reshape(*means.shape[:2], -1)], axis=2), offsets

    def update(self, moments: Array, dim: int, floor: float) -> tuple[Array, Array]:
        xp, means = library(moments), moments[..., :dim]
        spreads = moments[..., dim:].reshape(*means.shape, dim) - _outer(means)
        try:  # far cheaper than the eigenvalues, and usually enough
            xp.linalg.cholesky(spreads - self.from_variances(xp.full_like(means, floor)))
        except xp.linalg.LinAlgError:
            values, vectors = xp.linalg.eigh(spreads)
            spreads = (vectors * values.clip(min=floor)[..., None, :]) @ vectors.mT
        return means, spreads

    def units(self, scale: Array) -> Array:
        return _outer(scale)

    def diagonal(self, spreads: Array) -> Array:
        return spreads.diagonal(0, -2, -1)

    def from_variances(self, variances: Array) -> Array:
        identity = library(variances).eye(variances.shape[-1], dtype=variances.dtype, device=variances.device)
        return variances[..., None] * identity


DIAGONAL: Covariance = Diagonal()
COVARIANCES: dict[str, Covariance] = {"diagonal": DIAGONAL, "full": Full()}
