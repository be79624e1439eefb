"""Ways to tell two inputs' outputs apart. Each is fitted on some outputs, and maps others to one number a row."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from bodhi_exp.core.arrays import all_finite

_FEW, _HASHED, _WIDEST_COVARIANCE = 16, 32, 1024
_LARGEST = 1e15  # sums of squares of this still fit float32

ScoreFunction = Callable[[Tensor], Tensor]


def finite(outputs: Tensor) -> Tensor:
    """Return the outputs with 0 in place of NaN and infinity, and cut to a size that can be squared."""
    low, high = outputs.aminmax()
    if low >= -_LARGEST and high <= _LARGEST:
        return outputs
    return outputs.nan_to_num(0, 0, 0).clamp(-_LARGEST, _LARGEST)


@dataclass(frozen=True)
class Moments:
    """Each output value's mean and variance under the first input and under the second, each of shape (2, width)."""

    means: Tensor
    variances: Tensor
    count: int

    @classmethod
    def of(cls, first: Tensor, second: Tensor) -> "Moments":
        """Return the moments of two inputs' outputs, each of shape (rows, width)."""
        sides = finite(first), finite(second)
        offsets = [side - side[0] for side in sides]  # exact for a constant value, however large
        shifts = torch.stack([offset.mean(dim=0) for offset in offsets])
        squares = torch.stack([offset.square_().mean(dim=0) for offset in offsets])
        return cls(
            shifts + torch.stack([side[0] for side in sides]),
            (squares - shifts.square()).clamp(min=0),
            len(first),
        )

    @property
    def gap(self) -> Tensor:
        """The second input's mean output less the first's, shape (width,)."""
        return self.means[1] - self.means[0]

    @property
    def variance(self) -> Tensor:
        """Each output value's variance, pooled over the two inputs and never 0, shape (width,)."""
        return self.variances.mean(dim=0).clamp(min=1e-12 * float(self.gap.square().max()) + 1e-30)

    @property
    def strength(self) -> Tensor:
        """Each value's gap, in standard errors."""
        return self.gap.abs() / (2 * self.variance / self.count).sqrt()

    @property
    def clear(self) -> Tensor:
        """Whether each value's gap is beyond what chance gives among so many."""
        return self.strength > math.sqrt(2 * math.log(len(self.gap))) + 1


def _projection(centre: Tensor, weights: Tensor, columns: Tensor | slice = slice(None)) -> ScoreFunction:
    unit = (weights / weights.abs().max().clamp(min=1e-30))[columns]
    return lambda outputs: (finite(outputs[:, columns]) - centre[columns]) @ unit


def _l1_difference(moments: Moments, columns: Tensor | slice) -> ScoreFunction:
    """The likelihood ratio under Laplace noise: the difference of the L1 distances to the two centres."""
    low, high = (end[columns] for end in moments.means.aminmax(dim=0))
    weights = (moments.gap.sign() / moments.variance.sqrt())[columns]
    return lambda outputs: (finite(outputs[:, columns]).clamp(low, high) - low) @ weights


def _repeats(first: Tensor, second: Tensor, columns: Tensor) -> ScoreFunction:
    """Whether the very same output has come from one input and not from the other."""
    weights = torch.randint(2**62, (2 * len(columns),), generator=torch.Generator().manual_seed(0)) * 2 + 1

    def hashes(outputs: Tensor) -> Tensor:
        bits = outputs[:, columns].contiguous().view(torch.int32).long()
        return (bits * weights[: bits.shape[1]]).sum(dim=1)

    known = hashes(first), hashes(second)

    def score(outputs: Tensor) -> Tensor:
        codes = hashes(outputs)
        return torch.isin(codes, known[1]).float() - torch.isin(codes, known[0]).float()

    return score


def _not_finite(first: Tensor, second: Tensor) -> ScoreFunction:
    """Whether NaN and either infinity stand where one input's outputs have them more often than the other's."""

    def marks(outputs: Tensor) -> Tensor:
        return torch.cat([outputs.isnan(), outputs.isposinf(), outputs.isneginf()], dim=1).float()

    weights = marks(second).mean(dim=0) - marks(first).mean(dim=0)
    return lambda outputs: marks(outputs) @ weights


def _whitened(first: Tensor, second: Tensor, moments: Moments) -> ScoreFunction:
    """The projection that allows for noise which values share, and so looks where there is least."""
    spread = moments.variance.sqrt()
    rows = (
        torch.cat([finite(side) - mean for side, mean in zip((first, second), moments.means, strict=True)])
        / spread
    )
    covariance = (rows.T @ rows).double() / len(rows) + 1e-5 * torch.eye(rows.shape[1])
    weights = torch.linalg.solve(covariance, (moments.gap / spread).double()).to(spread) / spread
    return _projection(moments.means[0], weights)


def scores(
    first: Tensor, second: Tensor, change: Tensor, *, thorough: bool
) -> Iterator[tuple[str, ScoreFunction]]:
    """Yield each score with its name.

    Args:
        first, second: Outputs of the two inputs, shape (rows, width).
        change: The second input less the first, flattened.
        thorough: Also yield the scores that take long to fit.
    """
    moments, width = Moments.of(first, second), first.shape[1]
    centre, weights = moments.means[0], moments.gap / moments.variance
    strongest = moments.strength.argsort(descending=True)
    few = strongest[: int(moments.clear.sum().clamp(1, _FEW))]
    yield "shift", _projection(centre, weights, few)
    yield "shift", _l1_difference(moments, few)
    if width > len(few):
        yield "shift", _projection(centre, weights)
        if len(change) == width and change.count_nonzero() > 1:
            yield "shift", _projection(centre, finite(change).to(centre) / moments.variance.median())
        if thorough:
            yield "shift", _l1_difference(moments, slice(None))
    if not (all_finite(first) and all_finite(second)):
        yield "not finite", _not_finite(first, second)
    yield "repeats", _repeats(first, second, torch.cat([few[:1], torch.arange(min(width, _HASHED))]))
    totals, middle = moments.variances.sum(dim=1), moments.means[moments.variances.sum(dim=1).argmin()]
    if totals.max() > totals.min() * (1 + 4 / math.sqrt(moments.count * width)):
        yield "spread", lambda outputs: (finite(outputs) - middle).square_().sum(dim=1)
    if thorough and 1 < width <= min(_WIDEST_COVARIANCE, len(first)):
        yield "shared noise", _whitened(first, second, moments)
