"""Was the declared clip applied? If not, the residual points along the part that it should have removed."""

import math
from collections.abc import Iterator, Sequence

from bodhi_exp.audit.checks.base import Test, levels, pooled, worst_vector
from bodhi_exp.audit.checks.tally import LayerTally
from bodhi_exp.audit.checks.totals import symmetric_p

_CLEARLY_VISIBLE = 6  # standard deviations


def skipped_clip_would_show(tallies: Sequence[LayerTally]) -> bool:
    """Tell whether the declared clip removes enough for the check to notice if it were skipped."""
    return math.sqrt(sum(tally.sums["clip excess"] for tally in tallies)) > _CLEARLY_VISIBLE


def check_clipping(tallies: Sequence[LayerTally]) -> Iterator[Test]:
    """Yield the tests for a skipped clip: over all layers, in each, and on each one's worst vector."""
    noise = tallies[0].noise
    if noise.clip_norm is None:
        return

    def finding(where: str) -> str:
        return (
            f"Clipping: the residual {where} still holds the part of the features that a clip to "
            f"L{noise.law.power} norm {noise.clip_norm:g} should have removed. Was the clip skipped?"
        )

    for scope, layer, where, members in levels(tallies):
        products, squares = (sum(t.sums[f"clip {part}"] for t in members) for part in ("products", "squares"))
        p = symmetric_p(max(products, 0), squares, math.sqrt(pooled(members).square_gaps) / 2)
        yield Test("clipping/excess", scope, layer, float(p), finding(where))
    for tally in tallies:
        p, _, place = worst_vector(tally, "clipping")
        yield Test("clipping/excess", "vector", tally.name, p, finding(f"on {place} in layer {tally.name}"))
