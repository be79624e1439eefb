"""The paper's distances between all clean and all noised values, as its Table IV computes them."""

import math

import numpy as np
from scipy import special

from bodhi_exp.mechanisms.families import Floats

_BINS = 20
_FLOOR = 1e-10
_BOX = 0.5  # the width of the boxes in which MMD's kernel is expanded
_ORDER = 12
_REACH = 12  # boxes; the kernel is below 1e-15 beyond them


def _shares(clean: Floats, noised: Floats) -> tuple[Floats, Floats]:
    low, high = min(clean.min(), noised.min()), max(clean.max(), noised.max())
    span = (
        (float(low), float(high))
        if high - low > 1e-9 * abs(high)
        else (low - 1 - abs(low), high + 1 + abs(high))
    )
    first, second = (np.histogram(values, _BINS, span)[0] / len(values) for values in (clean, noised))
    return first, second


def chi_square(clean: Floats, noised: Floats) -> float:
    """Return the chi-square distance of the noised values' 20-bin histogram from the clean values'."""
    expected, observed = _shares(clean, noised)
    expected = np.maximum(expected, _FLOOR)
    return float(((observed - expected) ** 2 / expected).sum())


def kl_divergence(clean: Floats, noised: Floats) -> float:
    """Return the Kullback-Leibler divergence of the noised values' histogram from the clean one, in nats."""
    expected, observed = _shares(clean, noised)
    return float(special.rel_entr(observed + _FLOOR, expected + _FLOOR).sum())


def rmse(clean: Floats, noised: Floats) -> float:
    """Return the root mean square of the differences between paired values."""
    return math.sqrt(np.square(noised - clean).mean())


def wasserstein(clean: Floats, noised: Floats) -> float:
    """Return the 1-Wasserstein distance between two samples of the same size."""
    return float(np.abs(np.sort(clean) - np.sort(noised)).mean())


def _box_interactions() -> Floats:
    """Return the Taylor coefficients of exp(-(gap + a - b)^2) in a^i b^j, for each gap between boxes."""
    gaps = _BOX * np.arange(_REACH + 1)[:, None, None]
    i, j = np.ogrid[:_ORDER, :_ORDER]
    terms = (-1.0) ** i * special.eval_hermite(i + j, gaps) * np.exp(-(gaps**2))
    return np.asarray(terms / (special.factorial(i) * special.factorial(j)))


_INTERACTIONS = _box_interactions()


def mmd(clean: Floats, noised: Floats) -> float:
    """Return the biased squared maximum mean discrepancy for the kernel exp(-d^2).

    A fast Gauss transform keeps the memory linear in the number of values.
    """
    values = np.concatenate([clean, noised])
    positions = np.round(values / _BOX)
    boxes, members = np.unique(positions, return_inverse=True)
    offsets = values - positions * _BOX
    powers = np.repeat([1 / len(clean), -1 / len(noised)], [len(clean), len(noised)])
    moments = np.empty((len(boxes), _ORDER))
    for order in range(_ORDER):
        moments[:, order] = np.bincount(members, powers)
        powers = powers * offsets
    total = 0.0
    for gap, interaction in enumerate(_INTERACTIONS):
        above = np.searchsorted(boxes, boxes + gap).clip(max=len(boxes) - 1)
        paired = boxes[above] - boxes == gap
        total += (2 if gap else 1) * float(np.vdot(moments[above[paired]] @ interaction, moments[paired]))
    return max(total, 0.0)
