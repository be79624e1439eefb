"""Confidence intervals."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike
from scipy import special

from bodhi_exp.core.streams import stream

_RESAMPLES = 4000


class Estimate(NamedTuple):
    """A value and the ends of its confidence interval."""

    value: float
    low: float
    high: float

    def within(self, low: float | None, high: float | None) -> "Estimate":
        """Cut the interval to the values that are possible."""
        return Estimate(float(self.value), *np.clip([self.low, self.high], low, high).tolist())

    def named(self, name: str) -> dict[str, float]:
        """Return the three numbers as the metrics `NAME`, `NAME_low` and `NAME_high`."""
        return {name: self.value, f"{name}_low": self.low, f"{name}_high": self.high}


def binomial_interval(successes: float, trials: float, level: float = 0.95) -> tuple[float, float]:
    """Return the exact (Clopper-Pearson) interval for a rate."""
    tail = (1 - level) / 2
    low = special.betaincinv(successes, trials - successes + 1, tail) if successes else 0.0
    high = special.betaincinv(successes + 1, trials - successes, 1 - tail) if successes < trials else 1.0
    return float(low), float(high)


def t_interval(values: Sequence[float], level: float = 0.95) -> tuple[float, float]:
    """Return Student's interval for a mean. It is undefined (NaN) for fewer than two values."""
    _, low, high = clustered_ratio(values, 1.0, np.arange(len(values)), level)
    return low, high


def clustered_ratio(
    numerators: ArrayLike, denominators: ArrayLike, images: ArrayLike, level: float = 0.95
) -> Estimate:
    """Return sum(numerators) / sum(denominators), with a cluster-robust Student interval.

    Rows with a NaN are left out, and what is then undefined is NaN.
    """
    above, below = np.broadcast_arrays(np.asarray(numerators, float), np.asarray(denominators, float))
    usable = ~np.isnan(above + below) & ((above != 0) | (below != 0))
    above, below = above[usable], below[usable]
    if not below.sum():
        return Estimate(math.nan, math.nan, math.nan)
    value = float(above.sum() / below.sum())
    residuals = np.bincount(
        np.unique(np.asarray(images)[usable], return_inverse=True)[1], above - value * below
    )
    if (count := len(residuals)) < 2:
        return Estimate(value, math.nan, math.nan)
    error = math.sqrt(count / (count - 1) * (residuals**2).sum()) / below.sum()
    margin = float(special.stdtrit(count - 1, (1 + level) / 2) * error)
    return Estimate(value, value - margin, value + margin)


def clustered_mean(values: ArrayLike, images: ArrayLike) -> Estimate:
    """Return the mean over questions, with a 95% interval that counts each image as one cluster.

    Give it differences to compare two policies in pairs.
    """
    return clustered_ratio(values, 1.0, images)


def clustered_rate(scores: ArrayLike, images: ArrayLike) -> Estimate:
    """Return the mean of scores from 0 to 1. Where all are 0 or all are 1, each image counts as one trial."""
    estimate, count = clustered_mean(scores, images).within(0, 1), len(np.unique(np.asarray(images)))
    if estimate.value in (0, 1):
        return Estimate(estimate.value, *binomial_interval(round(count * estimate.value), count))
    return estimate


def bounded_ratio(parts: ArrayLike, wholes: ArrayLike, least: float) -> Estimate:
    """Return sum(parts) / sum(wholes) over independent clusters, whose own ratios lie from `least` to 1.

    The interval is a Bayesian bootstrap with one more cluster at the worst or the best end, for what a small sample
    may have missed. For equal clusters that are wholly right or wrong, that is the exact binomial interval.
    """
    above, below = np.asarray(parts, float), np.asarray(wholes, float)
    if least == 0 and (below == below[0]).all() and np.isin(above, (0, below[0])).all():
        right = int(np.count_nonzero(above))
        return Estimate(right / len(above), *binomial_interval(right, len(above)))
    draws = stream(0, "bounded ratio").standard_exponential((_RESAMPLES, len(above) + 1))
    weights, unseen = draws[:, 1:], draws[:, 0] * below.mean()
    low, high = ((weights @ above + end * unseen) / (weights @ below + unseen) for end in (least, 1))
    return Estimate(
        float(above.sum() / below.sum()), float(np.quantile(low, 0.025)), float(np.quantile(high, 0.975))
    )
