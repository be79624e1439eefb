"""EM's two matrix products, each between a few components and many vectors' statistics."""

import numpy as np
import torch
from torch import Tensor

# Up to this many multiplications, NumPy's BLAS can skip repacking its operands.
# For such thin products that is several times faster than torch on a CPU.
_SMALL_PRODUCT = 800_000
_NARROW = 128


class Statistics:
    """Holds T(x) for several fits, shape (fits, n, terms)."""

    def __init__(self, values: Tensor, transposed: Tensor | None = None) -> None:
        self.values = values
        narrow = values.is_cpu and values.shape[2] < _NARROW
        self._transposed = values.mT.contiguous() if narrow and transposed is None else transposed

    def select(self, fits: Tensor) -> "Statistics":
        transposed = None if self._transposed is None else self._transposed.index_select(0, fits)
        return Statistics(self.values.index_select(0, fits), transposed)

    def _blocks(self, components: int) -> list[slice]:
        _, n, terms = self.values.shape
        step = max(16, _SMALL_PRODUCT // (terms * components) // 16 * 16)
        return [slice(first, first + step) for first in range(0, n, step)]

    def score(self, coefficients: Tensor) -> Tensor:
        """Return coefficients (fits, K, terms) times every vector's statistics, shape (fits, K, n)."""
        if not self.values.is_cpu:
            return coefficients @ self.values.mT
        thin, blocks = coefficients.contiguous().numpy(), self._blocks(coefficients.shape[1])
        if self._transposed is None:
            parts = [(self.values.numpy()[:, rows] @ thin.mT).mT for rows in blocks]
        else:
            parts = [thin @ self._transposed.numpy()[..., rows] for rows in blocks]
        return torch.from_numpy(parts[0] if len(parts) == 1 else np.concatenate(parts, axis=2)).contiguous()

    def weigh(self, responsibilities: Tensor) -> Tensor:
        """Return the statistics summed with weights (fits, K, n), shape (fits, K, terms)."""
        if not self.values.is_cpu:
            return responsibilities @ self.values
        thin, values = responsibilities.numpy(), self.values.numpy()
        first, *others = self._blocks(thin.shape[1])
        total = thin[..., first] @ values[:, first]
        for rows in others:
            total += thin[..., rows] @ values[:, rows]
        return torch.from_numpy(total)
