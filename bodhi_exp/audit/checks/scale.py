"""Is there as much noise as declared?"""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from scipy import special

from bodhi_exp.audit.checks.base import Test, levels, name_several, pooled, worst_vector
from bodhi_exp.audit.checks.tally import LayerTally
from bodhi_exp.audit.checks.totals import Totals
from bodhi_exp.mechanisms.families import Family

_CLEAR = 1e-4  # a corrected p-value
_HEAVIER_TAILS = (
    3  # how many times as variable Laplace noise makes a variance as Gaussian noise does, or more
)


def _quantile(totals: Totals, law: Family, level: float) -> float:
    """Return a quantile of the measured scale over the true one."""
    shape = totals.count / law.power
    return float((special.gammaincinv(shape, level) / shape) ** (1 / law.power))


def ratio_interval(totals: Totals, law: Family, alpha: float) -> tuple[float, float]:
    """Return the exact interval for the true scale over the declared one, widened for rounding."""
    low, high = totals.ratio_bounds(law)
    return float(low / _quantile(totals, law, 1 - alpha / 2)), float(high / _quantile(totals, law, alpha / 2))


def smallest_shortfall(totals: Totals, law: Family, level: float, least: float) -> float:
    """Return the share of missing noise that the test at this level catches 95% of the time, if `least` is forgiven."""
    low, high = totals.ratio_bounds(law)
    threshold = least * _quantile(totals, law, level / 2) - float(high - low)
    return min(1.0, 1 - threshold / _quantile(totals, law, 0.95))


def _test(scope: str, layer: str | None, p: float, ratio: float, where: str, *, uneven: bool = False) -> Test:
    amount = f"{1 - ratio:.1%} too little" if ratio < 1 else f"{ratio - 1:.1%} too much"
    finding = f"Scale: the noise {where} is {ratio:.4g} times the declared scale, {amount}."
    return Test("scale/size", scope, layer, p, finding, ratio, uneven)


def _is_uneven(tally: LayerTally, ratio: float, values: float, places: int) -> bool:
    """Tell whether a place has less noise than its layer, by more than even a law with heavier tails would allow."""
    power, relative = tally.noise.law.power, ratio / max(tally.ratio, 1e-30)
    shape = values / power / (1 if relative < 0.25 else _HEAVIER_TAILS)
    return ratio < min(1, tally.ratio) and bool(
        special.gammainc(shape, shape * relative**power) * places < _CLEAR
    )


def _local(tally: LayerTally, scope: str, numbers: Any, totals: Totals) -> Test:
    """Test each image or channel. Name all that are clearly short or, with none, the most suspect."""
    law = tally.noise.law
    p, ratios = totals.scale_p(law, tally.settings.forgiven) * len(numbers), totals.ratio(law)
    named = (
        np.flatnonzero((p < 0.01) & (ratios < 1))
        if (p[ratios < 1] < _CLEAR).any()
        else np.array([p.argmin()])
    )
    weakest = named[ratios[named].argmin()]
    uneven = _is_uneven(tally, ratios[weakest], totals.count[weakest], len(numbers))
    named = named[ratios[named] < (ratios[weakest] + tally.ratio) / 2] if uneven else named
    ratio = float((totals.energy[named].sum() / max(totals.count[named].sum(), 1)) ** (1 / law.power))
    where = f"on {name_several(scope, numbers[named])} in layer {tally.name}"
    return _test(scope, tally.name, float(p.min()), ratio, where, uneven=uneven)


def check_scale(tallies: Sequence[LayerTally]) -> Iterator[Test]:
    law, forgiven = tallies[0].noise.law, tallies[0].settings.forgiven
    for scope, layer, where, members in levels(tallies):
        totals = pooled(members)
        scope = "pooled" if len(tallies) == 1 else scope
        yield _test(scope, layer, float(totals.scale_p(law, forgiven)), float(totals.ratio(law)), where)
    for tally in tallies:
        if len((images := tally.images)[0]) > 1:
            yield _local(tally, "image", *images)
        yield _local(tally, "channel", np.arange(tally.dim), tally.channels)
        p, ratio, place = worst_vector(tally, "scale")
        uneven = p < 1 and _is_uneven(tally, ratio, tally.dim, tally.vectors)
        yield _test("vector", tally.name, p, ratio, f"on {place} in layer {tally.name}", uneven=uneven)
