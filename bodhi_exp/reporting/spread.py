"""One metric over a setting's repetitions."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from bodhi_exp.core.intervals import binomial_interval, t_interval
from bodhi_exp.reporting.tables import format_estimate, format_value, round_to
from bodhi_exp.reporting.words import quantity

Metrics = Mapping[str, float]
_STEMS = {"scale_ratio": "scale", "epsilon_hat": "epsilon"}


def bounds(metric: str) -> tuple[str, str]:
    """Name the metrics that hold a run's own interval."""
    stem = _STEMS.get(metric, metric)
    return f"{stem}_low", f"{stem}_high"


@dataclass(frozen=True)
class Spread:
    """A metric's mean, standard deviation and 95% interval, over the `n` runs in which it is defined.

    The interval is exact for the rate of an event, and Student's for any other mean.
    """

    n: int
    mean: float
    std: float
    ci_low: float
    ci_high: float

    @classmethod
    def of(cls, runs: Sequence[Metrics], metric: str) -> "Spread":
        """Summarise one metric over some runs. With no value in any of them, every figure is NaN."""
        values, kind = sorted(run[metric] for run in runs if metric in run), quantity(metric)
        if not values:
            return cls(0, *[math.nan] * 4)
        low, high = t_interval(values)
        if kind.event:
            low, high = binomial_interval(sum(values), len(values))
        elif kind.low <= values[0] and values[-1] <= kind.high:  # a user's metric may only share the name
            low, high = np.clip([low, high], kind.low, kind.high).tolist()
        std = float(np.std(values, ddof=1)) if len(values) > 1 else math.nan
        return cls(len(values), float(np.mean(values)), std, low, high)

    def with_own_intervals(self, runs: Sequence[Metrics], metric: str) -> "Spread":
        """Widen to the runs' own intervals, as no number of seeds on the same images narrows one over images."""
        if metric in _STEMS and not all(run.get("interval_reliable", 1) for run in runs):
            return self
        low, high = (Spread.of(runs, end).mean for end in bounds(metric))
        return replace(
            self, ci_low=float(np.fmin(self.ci_low, low)), ci_high=float(np.fmax(self.ci_high, high))
        )

    def is_like(self, other: "Spread") -> bool:
        """Tell whether two differ by no more than rounding."""
        ours, theirs = ([one.mean, one.ci_low, one.ci_high] for one in (self, other))
        return bool(np.allclose(ours, theirs, rtol=2e-5, atol=0, equal_nan=True))

    def text(self, metric: str) -> str:
        """Return the mean and its interval, or for an event the count of runs and the rate's interval."""
        if self.n and quantity(metric).event:
            count = f"{self.mean * self.n:.0f}/{self.n}"
            return f"{count} [{self.ci_low:.2f}, {self.ci_high:.2f}]" if self.n > 1 else count
        return format_estimate(self.mean, self.ci_low, self.ci_high)

    def with_deviation(self) -> str:
        """Return the mean ± the standard deviation, as the papers give their figures."""
        return (
            " ± ".join(round_to(self.std, self.mean, self.std)) if self.std > 0 else format_value(self.mean)
        )
