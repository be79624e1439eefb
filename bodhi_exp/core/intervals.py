"""Confidence intervals."""

import math
from collections.abc import Sequence

import numpy as np
from scipy import special


def binomial_interval(successes: int, trials: int, level: float = 0.95) -> tuple[float, float]:
    """Return the exact (Clopper-Pearson) interval for a rate."""
    tail = (1 - level) / 2
    low = special.betaincinv(successes, trials - successes + 1, tail) if successes else 0.0
    high = special.betaincinv(successes + 1, trials - successes, 1 - tail) if successes < trials else 1.0
    return float(low), float(high)


def t_interval(values: Sequence[float], level: float = 0.95) -> tuple[float, float]:
    """Return Student's interval for a mean. It is undefined (NaN) for fewer than two values."""
    if len(values) < 2:
        return math.nan, math.nan
    error = np.std(values, ddof=1) / math.sqrt(len(values))
    margin = special.stdtrit(len(values) - 1, (1 + level) / 2) * error
    return float(np.mean(values) - margin), float(np.mean(values) + margin)
