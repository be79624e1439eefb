"""EM's two matrix products, each between a few components and many vectors' statistics."""

from functools import cache
from importlib import import_module
from typing import Any

import numpy as np

from bodhi_exp.core.arrays import Array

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


def _in_pairs(kernel: Any, values: Array, components: Array) -> Array:
    count = components.shape[1]
    padded = np.pad(components, ((0, 0), (0, 1), (0, 0))) if count % 2 else components
    return kernel(values, np.ascontiguousarray(padded, np.float32))[:, :count]


class Statistics:
    """Holds T(x) for several fits, shape (fits, n, terms). In float32 that is always [x, x^2]."""

    def __init__(self, values: Array, transposed: Array | None = None) -> None:
        self.values = values
        self._in_numpy = isinstance(values, np.ndarray)
        wide = self._in_numpy and values.shape[2] >= _NARROW and values.dtype == np.float32
        self._kernels = _kernels() if wide else None
        narrow = self._in_numpy and values.shape[2] < _NARROW and values.shape[1] <= _SHORT
        self._transposed = np.ascontiguousarray(values.mT) if narrow and transposed is None else transposed

    def select(self, fits: Array) -> "Statistics":
        return Statistics(self.values[fits], None if self._transposed is None else self._transposed[fits])

    def _step(self, components: int) -> int:
        _, n, terms = self.values.shape
        return int(min(n, max(16, _SMALL_PRODUCT // (terms * components) // 16 * 16)))

    def _split(self, rows: Array, components: int) -> tuple[Array, Array]:
        """View (fits, n, width) as whole blocks, shape (fits, blocks, step, width), and the rows left over."""
        step = self._step(components)
        end = rows.shape[1] // step * step
        return rows[:, :end].reshape(len(rows), -1, step, rows.shape[2]), rows[:, end:]

    def score(self, coefficients: Array) -> Array:
        """Return coefficients (fits, K, terms) times every vector's statistics, shape (fits, K, n)."""
        if not self._in_numpy:
            return coefficients @ self.values.mT
        if self._kernels:
            return _in_pairs(self._kernels.score, self.values, coefficients)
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
        if self._kernels:
            return _in_pairs(self._kernels.weigh, self.values, responsibilities)
        components = responsibilities.shape[1]
        (whole, rest), (weights, rest_weights) = (
            self._split(x, components) for x in (self.values, responsibilities.mT)
        )
        total = (weights.mT @ whole).sum(axis=1)
        return total + rest_weights.mT @ rest if rest.size else total
