"""Ways to describe a message's rows, each blind to one kind of change that a defence may draw afresh."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor
from torch.nn import functional

_QUANTILES = 256
_PROFILE = 16

Description = Callable[[Tensor], Tensor]


class Ranks:
    """Replaces each value by its normal score in its channel, which undoes any rising function of it."""

    def __init__(self, examples: Sequence[Tensor]) -> None:
        rows = torch.cat(list(examples)).sort(dim=0).values
        self._levels = rows[:: -(-len(rows) // _QUANTILES)].T.contiguous()
        steps = 2 * self._levels.shape[1] + 2
        self._scores: Tensor = torch.special.ndtri(torch.arange(1, steps) / steps)

    def __call__(self, values: Tensor) -> Tensor:
        columns = values.T.contiguous().to(self._levels.dtype)
        below, upto = (torch.searchsorted(self._levels, columns, side=side) for side in ("left", "right"))
        return self._scores[below + upto].T


def directions(values: Tensor) -> Tensor:
    """Blind to a scale and a shift of each row."""
    return functional.normalize(values - values.mean(dim=1, keepdim=True), dim=1, eps=1e-30)


def centred(values: Tensor) -> Tensor:
    """Blind to a scale and a shift of each channel of one image."""
    return functional.normalize(values - values.mean(dim=0), dim=0, eps=1e-30)


def ordered(values: Tensor) -> Tensor:
    """Blind to the order of the channels."""
    return values.sort(dim=1).values


def ordered_channels(values: Tensor) -> Tensor:
    """Blind to one order of the channels for the whole image: they are sorted by their means."""
    return values[:, values.mean(dim=0).argsort()]


def lengths(values: Tensor) -> Tensor:
    """Blind to any rotation of each row."""
    norms: Tensor = values.double().norm(dim=1, keepdim=True)
    return norms


def profiles(values: Tensor) -> Tensor:
    """Each row's length and the spread of its cosines with the others: blind to any rotation and any order."""
    around = values - values.mean(dim=0)
    units = functional.normalize(around, dim=1, eps=1e-30)
    cosines = (units @ units.T).sort(dim=1).values
    lengths = around.norm(dim=1, keepdim=True)
    picks = torch.linspace(0, max(len(values) - 2, 0), _PROFILE).round().long()
    return torch.cat([cosines[:, picks], lengths / lengths.mean().clamp(min=1e-30)], dim=1)


def invariants(examples: Sequence[Tensor]) -> list[Description]:
    """Return the descriptions to try where no learned map undoes the defence."""
    return [Ranks(examples), directions, centred, torch.abs, ordered, ordered_channels, profiles]
