"""EM's two matrix products, each between a few components and many vectors' statistics."""

import numpy as np

from bodhi_exp.core.arrays import Array, library
from bodhi_exp.mixture.covariances import DIAGONAL, Covariance

_COMPILED_FROM = 64  # dimensions


class Statistics:
    """The sufficient statistics T(x) of several fits' vectors, shape (fits, n, terms)."""

    def __init__(self, values: Array) -> None:
        self.values = values

    def select(self, fits: Array) -> "Statistics":
        """Return the statistics of the fits that a boolean mask marks."""
        return type(self)(self.values[fits])

    def expect(self, coefficients: Array, offsets: Array) -> tuple[Array, Array, Array]:
        """Take the E step, given each component's log-density as coefficients (fits, K, terms) and an offset.

        Return each component's count (fits, K) and its sum of the statistics, and the mean log-likelihood (fits,).
        """
        xp, logits = library(offsets), coefficients @ self.values.mT
        logits += offsets[..., None]
        peaks = xp.amax(logits, axis=1, keepdims=True)
        logits -= peaks
        # Subnormal numbers are a hundred times slower.
        densities = xp.exp(xp.clip(logits, -50, None, out=logits), out=logits)
        totals = densities.sum(axis=1, keepdims=True)
        densities /= totals
        likelihood = (xp.log(totals) + peaks).sum(axis=(1, 2)) / logits.shape[2]
        return densities.sum(axis=2), self.weigh(densities), likelihood

    def weigh(self, responsibilities: Array) -> Array:
        """Return the statistics summed with weights (fits, K, n), shape (fits, K, terms)."""
        return responsibilities @ self.values


class CompiledStatistics(Statistics):
    """Holds only x, for the diagonal statistics [x, x^2] in float32."""

    def __init__(self, x: Array, factors: Array | float = 1) -> None:
        from bodhi_exp.mixture.kernels import padded  # Numba takes most of a second to load

        self._padded = padded(x, factors)
        self.values = self._padded[:, : x.shape[1], : x.shape[2]]

    def expect(self, coefficients: Array, offsets: Array) -> tuple[Array, Array, Array]:
        from bodhi_exp.mixture.kernels import step

        parameters = map(np.ascontiguousarray, (coefficients, offsets))
        counts, sums, likelihood = step(self._padded, self.values.shape[1], *parameters)
        return counts, sums, likelihood

    def weigh(self, responsibilities: Array) -> Array:
        return np.concatenate([responsibilities @ x for x in (self.values, np.square(self.values))], axis=2)


def is_compiled(x: Array, covariance: Covariance) -> bool:
    """Tell whether the compiled step serves these vectors."""
    is_single = isinstance(x, np.ndarray) and x.dtype == np.float32
    return is_single and covariance is DIAGONAL and x.shape[2] >= _COMPILED_FROM


def statistics_of(centred: Array, scale: Array, covariance: Covariance) -> Statistics:
    """Return the statistics of centred / scale, in the form that is fastest for them."""
    if is_compiled(centred, covariance):
        return CompiledStatistics(centred, 1 / scale)
    return Statistics(covariance.statistics(centred, scale))
