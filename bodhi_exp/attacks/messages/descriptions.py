"""Transforms of a message's rows, shape (n, width), each unaffected by one change that a defence may make."""

import math
from collections.abc import Callable, Iterable, Sequence

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

_QUANTILES = 256
_PROFILE = 16
_MOST_VALUES = 8_000_000  # to take the quantiles from

Descriptor = Callable[[Tensor], Tensor]


class Ranks:
    """Replaces each value by its normal score in its channel, which undoes any rising function of it."""

    def __init__(self, examples: Sequence[Tensor]) -> None:
        channels = ordered(torch.cat(list(examples)).T.contiguous())
        self._levels = channels[:, :: math.ceil(channels.shape[1] / _QUANTILES)].contiguous()
        self._ties_end = torch.searchsorted(self._levels, self._levels, side="right")
        steps = 2 * self._levels.shape[1] + 2
        self._scores: Tensor = torch.special.ndtri(torch.arange(1, steps) / steps)

    def __call__(self, values: Tensor) -> Tensor:
        columns = values.T.contiguous().to(self._levels.dtype)
        below = torch.searchsorted(self._levels, columns)
        nearest = below.clamp(max=self._levels.shape[1] - 1)
        upto = torch.where(
            self._levels.gather(1, nearest) == columns, self._ties_end.gather(1, nearest), below
        )
        return self._scores[below + upto].T


def directions(values: Tensor) -> Tensor:
    """Centre and normalise each row, which removes a scale and a shift of that row."""
    return functional.normalize(values - values.mean(dim=1, keepdim=True), dim=1, eps=1e-30)


def centred(values: Tensor) -> Tensor:
    """Centre and normalise each channel, which removes a scale and a shift of that channel in one image."""
    return functional.normalize(values - values.mean(dim=0), dim=0, eps=1e-30)


def ordered(values: Tensor) -> Tensor:
    """Sort each row's values, which removes any shuffle of its channels."""
    return torch.from_numpy(np.sort(values.numpy(), axis=1))  # faster than PyTorch's


def ordered_channels(values: Tensor) -> Tensor:
    """Sort the channels by their means, which removes a shuffle that all rows of an image share."""
    return values[:, values.mean(dim=0).argsort()]


def lengths(values: Tensor) -> Tensor:
    """Return each row's length, shape (n, 1), which no rotation changes."""
    norms: Tensor = values.double().norm(dim=1, keepdim=True)
    return norms


def profiles(values: Tensor) -> Tensor:
    """Return quantiles of each row's cosines with the others, and its length. No rotation changes them."""
    around = values - values.mean(dim=0)
    units = functional.normalize(around, dim=1, eps=1e-30)
    cosines = ordered(units @ units.T)
    lengths = around.norm(dim=1, keepdim=True)
    picks = torch.linspace(0, max(len(values) - 2, 0), _PROFILE).round().long()
    return torch.cat([cosines[:, picks], lengths / lengths.mean().clamp(min=1e-30)], dim=1)


def invariants(examples: Iterable[Tensor]) -> list[Descriptor]:
    """Return the descriptions to try where no learned map undoes the defence."""
    some, count = [], 0
    for values in examples:
        some.append(values)
        count += values.numel()
        if count >= _MOST_VALUES:
            break
    return [Ranks(some), directions, centred, torch.abs, ordered, ordered_channels, profiles]
