"""Does the noise follow the declared law? Every test here ignores its scale, which has its own check."""

import math
from collections.abc import Iterator, Sequence

import numpy as np
from scipy import special

from bodhi_exp.audit.checks.base import Test, levels, pooled, worst_channel, worst_vector
from bodhi_exp.audit.checks.tally import HISTOGRAM_SHIFT, LayerTally
from bodhi_exp.mechanisms.families import Floats

_GENERATOR_TAIL = 1e-6  # float32 generators stop short of rarer values, which is no fault
_QUANTILES = np.linspace(0, 1, 201)
_FINITE_BINS = 0x7F000000 >> HISTOGRAM_SHIFT
_OUTER_EDGES = (
    (np.arange(1, _FINITE_BINS + 1, dtype=np.uint32) << HISTOGRAM_SHIFT).view(np.float32).astype(float)
)
_UPPER_EDGES = np.concatenate([-_OUTER_EDGES[-2::-1], [0], _OUTER_EDGES])


def _cdf_errors(tally: LayerTally) -> Floats:
    """Return the residuals' distribution function minus the fitted law's, at the law's quantiles."""
    positive, negative = tally.histogram.reshape(2, -1)[:, :_FINITE_BINS]
    counts = np.concatenate([negative[::-1], positive])
    fitted = tally.noise.law.cdf(_UPPER_EDGES / tally.ratio)
    return np.asarray(np.interp(_QUANTILES, fitted, counts.cumsum() / counts.sum() - fitted))


def _share_above(tally: LayerTally, size: float) -> float:
    """Return the chance that a value is above `size` times the scale fitted to its own layer."""
    power, count = tally.noise.law.power, float(tally.totals.count)
    return float(special.betaincc(1 / power, (count - 1) / power, min(size**power / count, 1)))


def _tails(members: Sequence[LayerTally], scope: str, layer: str | None, where: str) -> Iterator[Test]:
    law = members[0].noise.law
    bounds = [tally.totals.ratio_bounds(law) for tally in members]
    at_most = max(t.largest[1] / max(low, 1e-30) for t, (low, _) in zip(members, bounds, strict=True))
    # Shares of a sum are negatively associated, so the product bounds the chance that all stay small.
    log_p = sum(special.xlog1py(tally.totals.count, -_share_above(tally, at_most)) for tally in members)
    reachable = 2 * law.cdf(np.array(-at_most)) > _GENERATOR_TAIL
    expected = sum(tally.totals.count * _share_above(tally, at_most) for tally in members)
    finding = (
        f"Shape: the noise {where} never exceeds {max(t.largest[1] for t in members):.3g} times the declared "
        f"scale, where {law.title} noise of its size would about {expected:,.0f} times. Is it truncated?"
    )
    yield Test("shape/tails", scope, layer, math.exp(log_p) if reachable else 1.0, finding)
    if layer is not None:
        (tally,) = members
        at_least = max(tally.largest[0], 0) / bounds[0][1]
        finding = (
            f"Shape: a value {where} is {at_least:.3g} times the measured scale, too far out for "
            f"{law.title} noise."
        )
        yield Test("shape/outlier", scope, layer, tally.totals.count * _share_above(tally, at_least), finding)


def check_shape(tallies: Sequence[LayerTally]) -> Iterator[Test]:
    """Yield the tests of the noise's mean, its distribution function and its tails."""
    noised = [tally for tally in tallies if tally.totals.count > 1 and tally.ratio > 0]
    errors = {tally.name: _cdf_errors(tally) * tally.totals.count for tally in noised}
    for scope, layer, where, members in levels(noised):
        totals = pooled(members)
        distance = np.abs(sum(errors[tally.name] for tally in members)).max() / totals.count
        rounding = sum(0.2 * tally.totals.square_gaps / tally.ratio**2 for tally in members) / totals.count
        # The Dvoretzky-Kiefer-Wolfowitz bound; fitting the scale only makes it more cautious.
        p = 2 * math.exp(-2 * totals.count * max(distance - rounding, 0) ** 2)
        title = members[0].noise.law.title
        finding = (
            f"Shape: the noise {where} is not {title}: its distribution is off by up to "
            f"{distance:.1%} of the values."
        )
        off_centre = _off_centre(where, totals.total / totals.count)
        yield Test("shape/mean", scope, layer, float(totals.mean_p()), off_centre)
        yield Test("shape/law", scope, layer, p, finding)
        yield from _tails(members, scope, layer, where)
    for tally in noised:
        means = tally.channels.total / np.maximum(tally.channels.count, 1)
        for scope, (p, mean, place) in (
            ("channel", worst_channel(tally.channels.mean_p(), means)),
            ("vector", worst_vector(tally, "mean")),
        ):
            yield Test(
                "shape/mean", scope, tally.name, p, _off_centre(f"on {place} in layer {tally.name}", mean)
            )


def _off_centre(where: str, mean: float) -> str:
    return f"Shape: the noise {where} has a mean of {mean:+.3g} times the declared scale, not zero."
