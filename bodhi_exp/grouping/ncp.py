"""The normalised certainty penalty (Eq. 3 and 4)."""

import numpy as np
import torch
from torch import Tensor

_RANGE_SAMPLE = 1024


def robust_ranges(vectors: Tensor) -> Tensor:
    """Return each dimension's 95th minus its 5th percentile, over at most about a thousand vectors."""
    step = len(vectors) // _RANGE_SAMPLE | 1  # odd, so that it does not fall in step with the grid
    ordered = np.sort(vectors[::step].T.contiguous().numpy(), axis=1)  # several times faster than a quantile
    last = ordered.shape[1] - 1
    return torch.from_numpy(ordered[:, round(0.95 * last)] - ordered[:, round(0.05 * last)])


def certainty_penalty(groups: Tensor, ranges: Tensor) -> Tensor:
    """Return how much of each dimension's range a group spans, on average.

    Args:
        groups: Feature vectors, shape (..., n, dim).
        ranges: Shape (..., dim), or one that broadcasts to it. A constant dimension adds nothing.
    """
    spans = groups.amax(dim=-2) - groups.amin(dim=-2)
    return (spans * torch.where(ranges > 0, 1 / ranges, 0.0)).mean(dim=-1)
