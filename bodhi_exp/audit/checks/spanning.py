"""A sample that spans a layer's vectors, by keeping fewer of their channels as more of them come."""

from typing import Any

import numpy as np

from bodhi_exp.mechanisms.families import Floats

MOST_VECTORS = 1 << 15
_MOST_VALUES = 1 << 17


class SpanningSample:
    """Evenly spaced channels of a layer's first vectors, and sums over all of its residuals.

    Attributes:
        channel_sums: Each channel's sum and its sum of squares over every vector, shape (2, dim).
        values: The residuals that were kept, shape (vectors, channels).
        vector_sums: Those vectors' sums and sums of squares over all their channels, shape (2, vectors).
        origins: Their images (or -1) and their indices there, shape (vectors, 2).
    """

    def __init__(self, dim: int) -> None:
        self.channel_sums = np.zeros((2, dim))
        self.values: Floats = np.empty((0, dim), np.float32)
        self.vector_sums: Floats = np.empty((2, 0))
        self.origins: Any = np.empty((0, 2), np.int64)
        self._stride = 1

    def add(self, residuals: Floats, origins: Any) -> None:
        """Take residuals of shape (n, dim), and each vector's image (or -1) and index."""
        terms = residuals, np.square(residuals)
        self.channel_sums += [term.sum(axis=0, dtype=np.float64) for term in terms]
        room = min(len(residuals), MOST_VECTORS - len(self.values))
        if not room:
            return
        while (len(self.values) + room) * self.values.shape[1] > _MOST_VALUES:
            self.values, self._stride = self.values[:, ::2], 2 * self._stride
        self.values = np.vstack([self.values, residuals[:room, :: self._stride]])
        sums = [term[:room].sum(axis=1, dtype=np.float64) for term in terms]
        self.vector_sums = np.hstack([self.vector_sums, sums])
        self.origins = np.vstack([self.origins, origins[:room]])
