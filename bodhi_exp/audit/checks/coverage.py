"""Did every declared value get noise?"""

from collections.abc import Iterator, Sequence

import numpy as np

from bodhi_exp.audit.checks.base import Test, levels, pooled, worst_channel, worst_vector
from bodhi_exp.audit.checks.tally import LayerTally

_TOLERATED_ERASURE = 0.01


def _erasure(tally: LayerTally) -> Test:
    """No chance is involved here: the format cannot hold this noise on values this large."""
    shares = 1 - tally.channels.count / tally.vectors
    widespread = shares.mean() > _TOLERATED_ERASURE
    where = "" if widespread else f" in channel {shares.argmax()}"
    cause = f"a grid of {tally.step:.3g}" if tally.step else str(tally.precision).removeprefix("torch.")
    advice = (
        "Audit the values before the rounding, or test the whole pipeline with audit_mechanism."
        if tally.step
        else "They are too large for it: add and send the noise in float32, or centre the features first."
    )
    finding = (
        f"Coverage: rounding to {cause} erases most of the noise on "
        f"{shares.mean() if widespread else shares.max():.1%} of the values{where} in layer {tally.name}. {advice}"
    )
    return Test(
        "coverage/erasure", "layer", tally.name, float(not widespread and shares.max() <= 0.5), finding
    )


def check_coverage(tallies: Sequence[LayerTally]) -> Iterator[Test]:
    """Yield the tests for values that were left unchanged, or whose noise was erased by rounding."""
    for scope, layer, where, members in levels(tallies):
        totals = pooled(members)
        clean, vectors = sum(t.sums["clean vectors"] for t in members), sum(t.vectors for t in members)
        if totals.unchanged == totals.count:
            finding = f"Coverage: there is no noise at all {where}."
        elif clean > totals.unchanged_by_chance:
            finding = f"Coverage: {clean:,} of {vectors:,} sensitive vectors {where} got no noise."
        else:
            finding = (
                f"Coverage: {totals.unchanged:,.0f} of {totals.count:,.0f} sensitive values {where} are "
                f"unchanged, where rounding explains at most {totals.unchanged_by_chance:,.0f}. If they were "
                "quantised after the noise, declare the widest step as grid."
            )
        p = totals.coverage_p(totals, members[0].noise.law)
        yield Test("coverage/unchanged", scope, layer, float(p), finding)
    for tally in tallies:
        yield _erasure(tally)
        shares = tally.channels.unchanged / np.maximum(tally.channels.count, 1)
        for scope, (p, share, place) in (
            ("channel", worst_channel(tally.channels.coverage_p(tally.totals, tally.noise.law), shares)),
            ("vector", worst_vector(tally, "coverage")),
        ):
            finding = f"Coverage: {place} in layer {tally.name} is left clean in {share:.0%} of its values."
            # When most of the layer is clean, naming one channel or vector would mislead.
            local = tally.totals.unchanged < tally.totals.count and (share > 0.5 or scope == "vector")
            yield Test("coverage/unchanged", scope, tally.name, float(p) if local else 1.0, finding)
