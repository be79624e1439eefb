"""Confidence intervals."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray
from scipy import special

from bodhi_exp.core.streams import stream

_RESAMPLES, _AT_ONCE = 4000, 500
_FEW = 10  # Student's interval needs about this many images that differ from the rest


class Estimate(NamedTuple):
    """A value and the ends of its confidence interval."""

    value: float
    low: float
    high: float

    def within(self, low: float | None, high: float | None) -> "Estimate":
        """Cut the interval to the values that are possible."""
        return Estimate(float(self.value), *np.clip([self.low, self.high], low, high).tolist())

    def spanning(self, low: float, high: float) -> "Estimate":
        """Widen the interval to hold another. An undefined one becomes that other."""
        return Estimate(self.value, float(np.fmin(self.low, low)), float(np.fmax(self.high, high)))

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
    """Return Student's interval for a mean. It is undefined (NaN) unless two of the values differ."""
    _, low, high = clustered_ratio(values, 1.0, np.arange(len(values)), level)
    return low, high


class _Clusters(NamedTuple):
    """Each image's sum of numerators, sum of denominators and number of rows, all of shape (images,)."""

    above: NDArray[np.float64]
    below: NDArray[np.float64]
    rows: NDArray[np.float64]

    @classmethod
    def of(cls, numerators: ArrayLike, denominators: ArrayLike, images: ArrayLike) -> "_Clusters":
        above, below = np.broadcast_arrays(np.asarray(numerators, float), np.asarray(denominators, float))
        usable = ~np.isnan(above + below)
        image = np.unique(np.asarray(images)[usable], return_inverse=True)[1]
        above, below = above[usable], below[usable]
        return cls(*(np.bincount(image, x).astype(float) for x in (above, below, np.ones(len(image)))))

    def unusual(self) -> int:
        """Count the images whose own ratio is not the median one. Only they show any variance."""
        defined = self.below != 0
        if not defined.any():
            return 0
        usual = np.quantile(self.above[defined] / self.below[defined], 0.5, method="lower")
        return int((~np.isclose(self.above, usual * self.below, rtol=1e-9, atol=1e-12)).sum())


def clustered_ratio(
    numerators: ArrayLike, denominators: ArrayLike, images: ArrayLike, level: float = 0.95
) -> Estimate:
    """Return sum(numerators) / sum(denominators), with a cluster-robust Student interval.

    Rows with a NaN are left out, and what is then undefined is NaN. So is the interval where all images agree:
    for values with known bounds, the functions below give one.
    """
    above, below = np.broadcast_arrays(np.asarray(numerators, float), np.asarray(denominators, float))
    empty = (above == 0) & (below == 0)
    clusters = _Clusters.of(np.where(empty, np.nan, above), below, images)
    total, count = clusters.below.sum(), len(clusters.below)
    if not total:
        return Estimate(math.nan, math.nan, math.nan)
    value = float(clusters.above.sum() / total)
    if not clusters.unusual():
        return Estimate(value, math.nan, math.nan)
    residuals = clusters.above - value * clusters.below
    error = math.sqrt(count / (count - 1) * (residuals**2).sum()) / abs(total)
    margin = float(special.stdtrit(count - 1, (1 + level) / 2) * error)
    return Estimate(value, value - margin, value + margin)


def clustered_mean(values: ArrayLike, images: ArrayLike) -> Estimate:
    """Return the mean of values with no known bounds, with a 95% interval that counts each image as one cluster."""
    return clustered_ratio(values, 1.0, images)


def clustered_fraction(
    parts: ArrayLike, wholes: ArrayLike, images: ArrayLike, least: float = 0.0, most: float = 1.0
) -> Estimate:
    """Return sum(parts) / sum(wholes), where each row's own ratio lies from `least` to `most`.

    Where few images stand out from the rest, Student's interval is too narrow, and with none it is a point. It is
    then widened to that of `bounded_ratio`, which allows for what a sample of this size may have missed.
    """
    estimate, clusters = clustered_ratio(parts, wholes, images), _Clusters.of(parts, wholes, images)
    counted = clusters.below > 0
    if counted.any() and clusters.unusual() < _FEW:
        cautious = bounded_ratio(clusters.above[counted], clusters.below[counted], least, most)
        estimate = estimate.spanning(cautious.low, cautious.high)
    return estimate.within(least, most)


def clustered_rate(scores: ArrayLike, images: ArrayLike) -> Estimate:
    """Return the mean of scores from 0 to 1. Where all are 0 or all are 1, each image counts as one trial."""
    estimate, count = clustered_fraction(scores, 1.0, images), len(np.unique(np.asarray(images)))
    if estimate.value in (0, 1):
        return Estimate(estimate.value, *binomial_interval(round(count * estimate.value), count))
    return estimate


def clustered_change(scores: ArrayLike, others: ArrayLike, images: ArrayLike) -> Estimate:
    """Return the mean of `scores` less `others`, which lie from 0 to 1 and are paired by row."""
    return clustered_fraction(np.subtract(scores, others, dtype=float), 1.0, images, -1, 1)


def clustered_difference(values: ArrayLike, others: ArrayLike, images: ArrayLike) -> Estimate:
    """Return the mean of `values` less `others`, which have no known bounds and are paired by row.

    Where nearly all pairs differ alike, one that was missed is taken to differ by as much as any two values do.
    """
    both = np.array([values, others], float)
    differences = both[0] - both[1]
    clusters = _Clusters.of(differences, 1.0, images)
    count, span = len(clusters.rows), float(np.fmax.reduce(both, None) - np.fmin.reduce(both, None))
    if count > 1 and 0 < span < math.inf and clusters.unusual() < count / 2:
        return clustered_fraction(differences, 1.0, images, -span, span)
    return clustered_mean(differences, images)


def clustered_share(
    scores: ArrayLike, reference: ArrayLike, images: ArrayLike, floor: ArrayLike | None = None
) -> Estimate:
    """Return sum(scores - floor) / sum(reference - floor). All three lie from 0 to 1, and are paired by row."""
    base = 0.0 if floor is None else np.asarray(floor, float)
    parts, wholes = np.asarray(scores, float) - base, np.asarray(reference, float) - base
    estimate, clusters = clustered_ratio(parts, wholes, images), _Clusters.of(parts, wholes, images)
    if clusters.below.sum() <= 0 or clusters.unusual() >= _FEW:
        return estimate
    # The share's error is the mean of parts - share * wholes, over the mean whole. These weights bound that term.
    share = estimate.value
    weights = np.array([1, -share] if floor is None else [1, -share, share - 1])
    residuals = clusters.above - share * clusters.below
    error = bounded_ratio(residuals, clusters.rows, weights.clip(max=0).sum(), weights.clip(min=0).sum())
    whole = clusters.below.sum() / clusters.rows.sum()
    return estimate.spanning(share + error.low / whole, share + error.high / whole)


def bounded_ratio(parts: ArrayLike, wholes: ArrayLike, least: float, most: float = 1.0) -> Estimate:
    """Return sum(parts) / sum(wholes) over independent clusters, whose own ratios lie from `least` to `most`.

    The interval is a Bayesian bootstrap with one more cluster at the worst or the best end, for what a small sample
    may have missed. For equal clusters that are wholly right or wrong, that is the exact binomial interval.
    """
    above, below = np.asarray(parts, float), np.asarray(wholes, float)
    if (least, most) == (0, 1) and (below == below[0]).all() and np.isin(above, (0, below[0])).all():
        right = int(np.count_nonzero(above))
        return Estimate(right / len(above), *binomial_interval(right, len(above)))
    random, lows, highs = stream(0, "bounded ratio"), [], []
    for _ in range(_RESAMPLES // _AT_ONCE):
        draws = random.standard_exponential((_AT_ONCE, len(above) + 1))
        weights, unseen = draws[:, 1:], draws[:, 0] * below.mean()
        seen, total = weights @ above, weights @ below + unseen
        lows.append((seen + least * unseen) / total)
        highs.append((seen + most * unseen) / total)
    return Estimate(
        float(above.sum() / below.sum()), float(np.quantile(lows, 0.025)), float(np.quantile(highs, 0.975))
    )
