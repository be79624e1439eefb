"""From a test's error counts to lower bounds on epsilon and on mu, the parameter of a Gaussian trade-off curve."""

from collections.abc import Callable
from typing import Any

import numpy as np
from scipy import special

Bound = Callable[[Any, Any], Any]  # from upper limits on the false-positive and the false-negative rate


def upper_rate(errors: Any, trials: int, alpha: float) -> Any:
    """Return the Clopper-Pearson upper limit of an error rate. Two hold together with chance 1 - alpha."""
    limit = special.betaincinv(errors + 1, np.maximum(trials - errors, 1), 1 - alpha / 2)
    return np.where(errors < trials, limit, 1.0)


def epsilon_bound(false_positives: Any, false_negatives: Any, delta: float) -> Any:
    """Return the least epsilon that allows a test with these error rates, at this delta."""
    return np.log(np.maximum((1 - false_negatives - delta) / false_positives, 1))


def mu_bound(false_positives: Any, false_negatives: Any) -> Any:
    """Return the least mu whose Gaussian trade-off curve allows a test with these error rates."""
    return np.maximum(-special.ndtri(false_positives) - special.ndtri(false_negatives), 0)


def gaussian_epsilon(mu: float, delta: float) -> float:
    """Return the epsilon of a Gaussian trade-off curve. It holds for no other, Laplace's included."""
    from dp_accounting.gaussian_mechanism import get_epsilon_gaussian  # takes a second to import

    return float(get_epsilon_gaussian(1 / mu, delta)) if mu > 0 else 0.0
