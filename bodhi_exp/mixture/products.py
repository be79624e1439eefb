"""EM's two matrix products, each between a few components and many vectors' statistics."""

from functools import cache
from importlib import import_module
from typing import Any

import numpy as np

from bodhi_exp.core.arrays import Array, library
from bodhi_exp.mixture.covariances import DIAGONAL, Covariance

# Up to this many multiplications, NumPy's BLAS can skip repacking its operands, which is three times faster.
_SMALL_PRODUCT = 800_000
_NARROW, _SHORT = 128, 2048  # such sets are scored faster from a transposed copy


@cache
def _kernels() -> Any:
    """Loading them takes most of a second. Where Numba does not run, BLAS does their work."""
    try:
        return import_module("bodhi_exp.mixture.kernels")
    except ImportError:
        return None


class Statistics:
    """The sufficient statistics T(x) of several fits' vectors, shape (fits, n, terms)."""

    def __init__(self, values: Array, transposed: Array | None = None) -> None:
        self.values = values
        self._in_numpy = isinstance(values, np.ndarray)
        narrow = self._in_numpy and values.shape[2] < _NARROW and values.shape[1] <= _SHORT
        self._transposed = np.ascontiguousarray(values.mT) if narrow and transposed is None else transposed

    def select(self, fits: Array) -> "Statistics":
        """Return the statistics of the fits that a boolean mask marks."""
        return Statistics(self.values[fits], None if self._transposed is None else self._transposed[fits])

    def _step(self, components: int) -> int:
        _, n, terms = self.values.shape
        return int(min(n, max(16, _SMALL_PRODUCT // (terms * components) // 16 * 16)))

    def _split(self, rows: Array, components: int) -> tuple[Array, Array]:
        """View (fits, n, width) as whole blocks, shape (fits, blocks, step, width), and the rows left over."""
        step = self._step(components)
        end = rows.shape[1] // step * step
        return rows[:, :end].reshape(len(rows), -1, step, rows.shape[2]), rows[:, end:]

    def expect(self, coefficients: Array, offsets: Array) -> tuple[Array, Array, Array]:
        """Take the E step, given each component's log-density as coefficients (fits, K, terms) and an offset.

        Return each component's count (fits, K) and its sum of the statistics, and the mean log-likelihood (fits,).
        """
        xp, logits = library(offsets), self._score(coefficients)
        logits += offsets[..., None]
        peaks = xp.amax(logits, axis=1, keepdims=True)
        logits -= peaks
        # Subnormal numbers are a hundred times slower.
        densities = xp.exp(xp.clip(logits, -50, None, out=logits), out=logits)
        totals = densities.sum(axis=1, keepdims=True)
        densities /= totals
        likelihood = (xp.log(totals) + peaks).sum(axis=(1, 2)) / logits.shape[2]
        return densities.sum(axis=2), self.weigh(densities), likelihood

    def _score(self, coefficients: Array) -> Array:
        """Return coefficients (fits, K, terms) times every vector's statistics, shape (fits, K, n)."""
        if not self._in_numpy:
            return coefficients @ self.values.mT
        if self._transposed is not None:
            return coefficients @ self._transposed
        whole, rest = self._split(self.values, coefficients.shape[1])
        scores = (whole @ coefficients.mT[:, None]).reshape(len(whole), -1, coefficients.shape[1])
        if rest.size:
            scores = np.concatenate([scores, rest @ coefficients.mT], axis=1)
        return np.ascontiguousarray(scores.mT)

    def weigh(self, responsibilities: Array) -> Array:
        """Return the statistics summed with weights (fits, K, n), shape (fits, K, terms)."""
        if not self._in_numpy:
            return responsibilities @ self.values
        components = responsibilities.shape[1]
        (whole, rest), (weights, rest_weights) = (
            self._split(x, components) for x in (self.values, responsibilities.mT)
        )
        total = (weights.mT @ whole).sum(axis=1)
        return total + rest_weights.mT @ rest if rest.size else total


class CompiledStatistics(Statistics):
    """Holds only x, for the diagonal statistics [x, x^2] in float32."""

    def __init__(self, x: Array, factors: Array | float = 1) -> None:
        self._padded = _kernels().padded(x, factors)
        self.values = self._padded[:, : x.shape[1], : x.shape[2]]

    def select(self, fits: Array) -> "CompiledStatistics":
        return CompiledStatistics(self.values[fits])

    def expect(self, coefficients: Array, offsets: Array) -> tuple[Array, Array, Array]:
        parameters = map(np.ascontiguousarray, (coefficients, offsets))
        counts, sums, likelihood = _kernels().step(self._padded, self.values.shape[1], *parameters)
        return counts, sums, likelihood

    def weigh(self, responsibilities: Array) -> Array:
        return np.concatenate([responsibilities @ x for x in (self.values, np.square(self.values))], axis=2)


def is_compiled(x: Array, covariance: Covariance) -> bool:
    """Tell whether the compiled step serves these vectors."""
    is_single = isinstance(x, np.ndarray) and x.dtype == np.float32
    return is_single and covariance is DIAGONAL and 2 * x.shape[2] >= _NARROW and _kernels() is not None


def statistics_of(centred: Array, scale: Array, covariance: Covariance) -> Statistics:
    """Return the statistics of centred / scale, in the form that is fastest for them."""
    if is_compiled(centred, covariance):
        return CompiledStatistics(centred, 1 / scale)
    return Statistics(covariance.statistics(centred, scale))
