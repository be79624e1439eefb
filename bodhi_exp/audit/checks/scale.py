"""Is there as much noise as declared?"""

from collections.abc import Iterator, Sequence

from scipy import special

from bodhi_exp.audit.checks.base import Test, levels, pooled, worst_channel, worst_vector
from bodhi_exp.audit.checks.tally import LayerTally, Totals
from bodhi_exp.mechanisms.families import Family


def _quantile(totals: Totals, law: Family, level: float) -> float:
    """Return a quantile of the measured scale over the true one."""
    shape = totals.count / law.power
    return float((special.gammaincinv(shape, level) / shape) ** (1 / law.power))


def ratio_interval(totals: Totals, law: Family, alpha: float) -> tuple[float, float]:
    """Return the exact interval for the true scale over the declared one, widened for rounding."""
    low, high = totals.ratio_bounds(law)
    return float(low / _quantile(totals, law, 1 - alpha / 2)), float(high / _quantile(totals, law, alpha / 2))


def smallest_shortfall(totals: Totals, law: Family, level: float) -> float:
    """Return the share of missing noise that the test at this level catches 95% of the time."""
    low, high = totals.ratio_bounds(law)
    return min(
        1.0, 1 - (_quantile(totals, law, level / 2) - float(high - low)) / _quantile(totals, law, 0.95)
    )


def _test(scope: str, layer: str | None, p: float, ratio: float, where: str) -> Test:
    amount = f"{1 - ratio:.1%} too little" if ratio < 1 else f"{ratio - 1:.1%} too much"
    finding = f"Scale: the noise {where} is {ratio:.4g} times the declared scale, {amount}."
    return Test("scale/size", scope, layer, p, finding, too_little=ratio < 1)


def check_scale(tallies: Sequence[LayerTally]) -> Iterator[Test]:
    law = tallies[0].noise.law
    for scope, layer, where, members in levels(tallies):
        totals = pooled(members)
        scope = "pooled" if len(tallies) == 1 else scope
        yield _test(scope, layer, float(totals.scale_p(law)), float(totals.ratio(law)), where)
    for tally in tallies:
        for scope, (p, ratio, place) in (
            ("channel", worst_channel(tally.channels.scale_p(law), tally.channels.ratio(law))),
            ("vector", worst_vector(tally, "scale")),
        ):
            yield _test(scope, tally.name, p, ratio, f"on {place} in layer {tally.name}")
