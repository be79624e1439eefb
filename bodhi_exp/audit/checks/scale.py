"""Is there as much noise as declared?"""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from scipy import special

from bodhi_exp.audit.checks.base import Test, levels, name_several, pooled, worst_vector
from bodhi_exp.audit.checks.tally import LayerTally
from bodhi_exp.audit.checks.totals import Totals
from bodhi_exp.mechanisms.families import Family

_CLEAR = 1e-4  # a corrected p-value
_HEAVIER_TAILS = 3  # a variance varies up to so many times as much under Laplace as under Gaussian noise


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


def _test(scope: str, layer: str | None, p: float, totals: Totals, law: Family, where: str) -> Test:
    ratio = float(totals.ratio(law))
    amount = f"{1 - ratio:.1%} too little" if ratio < 1 else f"{ratio - 1:.1%} too much"
    finding = f"Scale: the noise {where} is {ratio:.4g} times the declared scale, {amount}."
    return Test("scale/size", scope, layer, p, finding, ratio, least=float(totals.ratio_bounds(law)[0]))


def _is_weaker(law: Family, place: Totals, than: float, places: int) -> bool:
    """Tell whether a place has less noise than a ratio, by more than even a law with heavier tails would allow."""
    ratio = float(place.ratio(law))
    relative = ratio / max(than, 1e-30)
    shape = place.count / law.power / (1 if relative < 0.25 else _HEAVIER_TAILS)
    return ratio < min(1, than) and bool(
        special.gammainc(shape, shape * relative**law.power) * places < _CLEAR
    )


def _local(tally: LayerTally, scope: str, numbers: Any, totals: Totals) -> Test:
    """Test each image, position or channel. Name all that are clearly short or, with none, the most suspect."""
    law = tally.noise.law
    p, ratios = totals.scale_p(law, tally.settings.forgiven) * len(numbers), totals.ratio(law)
    named = (
        np.flatnonzero((p < 0.01) & (ratios < 1))
        if (p[ratios < 1] < _CLEAR).any()
        else np.array([p.argmin()])
    )
    index = named[ratios[named].argmin()]
    weakest = totals.at([index])
    uneven = _is_weaker(law, weakest, tally.ratio, len(numbers))
    named = named[ratios[named] < (ratios[index] + tally.ratio) / 2] if uneven else named
    where = f"on {name_several(scope, numbers[named])} in layer {tally.name}"
    test = replace(_test(scope, tally.name, float(p.min()), totals.at(named), law, where), uneven=uneven)
    if not _is_weaker(law, weakest, test.ratio, len(named)):
        return test
    finding = f"{test.finding} It is weakest on {scope} {numbers[index]}, at {ratios[index]:.3g} times."
    return replace(test, finding=finding, least=float(weakest.ratio_bounds(law)[0]))


def _vector(tally: LayerTally, wider: Sequence[Test]) -> Test:
    """Test the most suspect vector, unless it is no weaker than an image, position or channel that is named."""
    law, rows = tally.noise.law, tally.suspects["scale"].rows
    short = (rows[:, 1] < 1) & (rows[:, 0] * tally.vectors < _CLEAR)
    p, ratio, place = worst_vector(tally, "scale", short if short.any() else slice(None))
    own = Totals(
        tally.dim, tally.dim * ratio**law.power, 0, 0, tally.dim * tally.totals.mean_square_gap, 0, 0
    )
    uneven = p < 1 and _is_weaker(law, own, tally.ratio, tally.vectors)
    named = [test.least for test in wider if test.uneven]
    p = 1.0 if uneven and named and not _is_weaker(law, own, min(named), tally.vectors) else p
    return replace(
        _test("vector", tally.name, p, own, law, f"on {place} in layer {tally.name}"), uneven=uneven
    )


def check_scale(tallies: Sequence[LayerTally]) -> Iterator[Test]:
    """Yield the tests of the noise's scale: overall, and by layer, image, position, channel and vector."""
    law, forgiven = tallies[0].noise.law, tallies[0].settings.forgiven
    for scope, layer, where, members in levels(tallies):
        totals = pooled(members)
        scope = "pooled" if len(tallies) == 1 else scope
        yield _test(scope, layer, float(totals.scale_p(law, forgiven)), totals, law, where)
    for tally in tallies:
        places = {"image": tally.images.found, "position": tally.positions.found}
        wider = [_local(tally, scope, *found) for scope, found in places.items() if len(found[0]) > 1]
        wider.append(_local(tally, "channel", np.arange(tally.dim), tally.channels))
        yield from (*wider, _vector(tally, wider))
