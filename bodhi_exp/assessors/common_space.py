"""A small space in which layers of any width can be fitted quickly."""

import numpy as np
import torch
from torch import Tensor

from bodhi_exp.core.streams import stream


class CommonSpace:
    """An orthonormal projection: channels are dealt into `width` groups and summed with random signs.

    Every channel counts, units are kept, and the projected noise has a law that can be drawn from directly.
    A layer no wider than `width` is left as it is.
    """

    def __init__(self, dim: int, width: int | None, seed: int) -> None:
        self.width = min(dim, width or dim)
        rng = stream(seed, "common space", dim)
        groups = rng.permutation(dim) % self.width
        self.group_sizes = np.bincount(groups).astype(np.float32)
        self._matrix = None
        if self.width < dim:
            self._matrix = torch.zeros(dim, self.width)
            weights = rng.choice([-1, 1], dim) / np.sqrt(self.group_sizes[groups])
            self._matrix[np.arange(dim), groups] = torch.from_numpy(weights).float()

    def project(self, vectors: Tensor) -> Tensor:
        """Map vectors of shape (..., dim) to shape (..., width)."""
        return vectors if self._matrix is None else vectors @ self._matrix.to(vectors)
