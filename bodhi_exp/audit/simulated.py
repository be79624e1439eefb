"""The verdict on noise whose effect on the features has no known law, from simulations of it."""

import math
from collections.abc import Mapping, Sequence

import numpy as np

from bodhi_exp.audit.verdict import Judgement

WEAKER = (0.8, 0.5)  # multiples of the declared scale that the audit tries to tell from it
LADDER = (0.25, 0.5, 0.8, 2.0, 4.0)


def invert_ladder(observed: float, ladder: Mapping[float, float]) -> float:
    """Return the multiple of the declared scale at which a simulated indicator equals the observed one.

    It is NaN beyond the stretch around 1 over which the indicator clearly rises.
    """
    factors = sorted(ladder)
    low = high = factors.index(1.0)
    while low > 0 and 0 < 1.01 * ladder[factors[low - 1]] < ladder[factors[low]]:
        low -= 1
    while high < len(factors) - 1 and 0 < 1.01 * ladder[factors[high]] < ladder[factors[high + 1]]:
        high += 1
    levels = [ladder[factor] for factor in factors[low : high + 1]]
    if low == high or not levels[0] <= observed <= levels[-1]:
        return math.nan
    return math.exp(np.interp(math.log(observed), np.log(levels), np.log(factors[low : high + 1])))


def judge_simulated(
    p_value: float,
    change: float,
    expected: Sequence[float],
    weaker_p: Mapping[float, float],
    ratio: float,
    alpha: float,
) -> Judgement:
    """Return the verdict on pixel noise. It is inconclusive if weaker noise would not have been caught.

    Args:
        p_value: Calibrated EMPA's, for the observed features.
        change: How far the noise moved the features.
        expected: The same for each draw of the reference.
        weaker_p: EMPA's largest p-value over simulations of each weaker noise.
        ratio: The estimated scale over the declared one.
    """
    caught = [factor for factor, p in weaker_p.items() if p <= alpha]
    shortfall = 1 - max(caught, default=math.nan)
    if p_value <= alpha:
        verdict = "mismatch"
        if change < min(expected):
            verdict = "under_noised"
        elif change > max(expected):
            verdict = "over_noised"
        finding = (
            f"EMPA: the features do not look like those under the declared pixel noise (p = {p_value:.3g}). They "
            f"moved {math.sqrt(change / (float(np.mean(expected)) or math.nan)):.3g} times as far as it moves them."
        )
        return Judgement(verdict, [finding], ratio=ratio, shortfall=shortfall)
    if not caught or math.isnan(p_value):
        finding = (
            "EMPA: half the declared noise could not have been told apart. Pixels saturate at scales near 1 "
            "and above; otherwise raise task.pixel_images or replicates."
        )
        return Judgement("inconclusive", [finding])
    return Judgement("consistent", ratio=ratio, shortfall=shortfall)
