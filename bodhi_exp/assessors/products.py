"""EM's two matrix products, each between a few components and many vectors' statistics."""

import numpy as np

from bodhi_exp.core.arrays import Array

# Up to this many multiplications, NumPy's BLAS can skip repacking its operands, which is three times faster.
_SMALL_PRODUCT = 800_000
_NARROW = 128


class Statistics:
    """Holds T(x) for several fits, shape (fits, n, terms)."""

    def __init__(self, values: Array, transposed: Array | None = None) -> None:
        self.values = values
        self._in_numpy = isinstance(values, np.ndarray)
        narrow = self._in_numpy and values.shape[2] < _NARROW
        self._transposed = np.ascontiguousarray(values.mT) if narrow and transposed is None else transposed

    def select(self, fits: Array) -> "Statistics":
        return Statistics(self.values[fits], None if self._transposed is None else self._transposed[fits])

    def _blocks(self, components: int) -> list[slice]:
        _, n, terms = self.values.shape
        step = max(16, _SMALL_PRODUCT // (terms * components) // 16 * 16) if self._in_numpy else n
        return [slice(first, first + step) for first in range(0, n, step)]

    def score(self, coefficients: Array) -> Array:
        """Return coefficients (fits, K, terms) times every vector's statistics, shape (fits, K, n)."""
        if not self._in_numpy:
            return coefficients @ self.values.mT
        scores = np.empty((*coefficients.shape[:2], self.values.shape[1]), dtype=self.values.dtype)
        for rows in self._blocks(coefficients.shape[1]):
            if self._transposed is None:
                scores[..., rows] = (self.values[:, rows] @ coefficients.mT).mT
            else:
                np.matmul(coefficients, self._transposed[..., rows], out=scores[..., rows])
        return scores

    def weigh(self, responsibilities: Array) -> Array:
        """Return the statistics summed with weights (fits, K, n), shape (fits, K, terms)."""
        first, *others = self._blocks(responsibilities.shape[1])
        total = responsibilities[..., first] @ self.values[:, first]
        for rows in others:
            total += responsibilities[..., rows] @ self.values[:, rows]
        return total
