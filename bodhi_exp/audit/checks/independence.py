"""Is every value's noise drawn afresh? Signs of correct noise are fair coins, whatever its scale or law."""

import math
from collections.abc import Callable, Iterator, Sequence

import numpy as np
import torch
from scipy import special

from bodhi_exp.audit.checks.base import Test, levels, name_vector, pooled
from bodhi_exp.audit.checks.pooling import check_pooling, too_small_p
from bodhi_exp.audit.checks.repeats import check_repeats
from bodhi_exp.audit.checks.tally import HISTOGRAM_SHIFT, NEARLY, LayerTally
from bodhi_exp.audit.checks.totals import symmetric_p
from bodhi_exp.mechanisms.families import Floats

_MAX_COMPARED = 1024  # rows or columns that are compared pair by pair
_FULL_BIN = 20  # so many expected values make a count nearly normal


def _gram(rows: Floats) -> torch.Tensor:
    tensor = torch.from_numpy(rows)  # NumPy's BLAS threads would fight with torch's
    return tensor @ tensor.T


def _pairs(signs: Floats, scope: str, layer: str | None, name: Callable[[int], str]) -> Test:
    """Test the two rows of `signs` that agree most."""
    agreement = _gram(signs).numpy()
    np.fill_diagonal(agreement, 0)
    first, second = divmod(int(np.abs(agreement).argmax()), len(signs))
    shared = max(np.count_nonzero(signs[first] * signs[second]), 1)
    p = symmetric_p(float(agreement[first, second]), shared) * max(len(signs) * (len(signs) - 1) / 2, 1)
    finding = (
        f"Independence: the noise on {name(first)} and on {name(second)}{f' in layer {layer}' if layer else ''} "
        f"has the same sign {0.5 + agreement[first, second] / shared / 2:.0%} of the time, not half."
    )
    return Test("independence/pairs", scope, layer, float(p), finding)


def _structure(tally: LayerTally) -> Iterator[Test]:
    signs = np.sign(tally.block)
    narrow = signs[:, :_MAX_COMPARED]
    yield _pairs(narrow.T, "channel", tally.name, lambda index: f"channel {index}")
    yield _pairs(signs[:256], "vector", tally.name, lambda index: name_vector(tally.block_origins[index]))
    gram = _gram(narrow if len(narrow) < narrow.shape[1] else narrow.T)
    strongest = math.sqrt(max(float(torch.linalg.eigvalsh(gram.double())[-1]), 0))
    edge = sum(map(math.sqrt, narrow.shape))
    finding = (
        f"Independence: the noise in layer {tally.name} has a pattern that vectors share, "
        f"{strongest / edge:.2g} times as strong as chance allows."
    )
    # The Davidson-Szarek bound on a random matrix's largest singular value.
    yield Test(
        "independence/pattern", "layer", tally.name, math.exp(-0.5 * max(strongest - edge, 0) ** 2), finding
    )


def _neighbours(tallies: Sequence[LayerTally]) -> Iterator[Test]:
    causes = {"channels": "broadcast over channels", "vectors": "shared between vectors"}
    for scope, layer, where, members in levels(tallies):
        sums = {
            axis: [sum(t.sums[f"{axis} {part}"] for t in members) for part in ("agreement", "pairs")]
            for axis in causes
        }
        axis = max(causes, key=lambda axis: abs(sums[axis][0]) / math.sqrt(max(sums[axis][1], 1)))
        agreement, pairs = sums[axis]
        finding = (
            f"Independence: the noise on neighbouring {axis} {where} has the same sign "
            f"{0.5 + agreement / max(pairs, 1) / 2:.1%} of the time, not half. Is one draw {causes[axis]}?"
        )
        p = len(causes) * float(symmetric_p(agreement, pairs))
        copied = agreement > pairs / 2  # repeats tilt this a little; only copies tilt it so far
        yield Test("independence/neighbours", scope, layer, p, finding, explanatory=3 * copied)


def _constraints(tallies: Sequence[LayerTally]) -> Iterator[Test]:
    for scope, layer, where, members in levels(tallies):
        for kind, symptom in (("sum", "sums to zero"), ("norm", "has the same norm")):
            hits, trials = (sum(t.sums[f"{kind} {part}"] for t in members) for part in ("hits", "trials"))
            p = special.betainc(hits, trials - hits + 1, NEARLY) if hits else 1
            finding = (
                f"Independence: the noise {where} {symptom} on {hits / max(trials, 1):.0%} of vectors. Is "
                "it normalised?"
            )
            yield Test(f"independence/{kind}", scope, layer, float(p), finding)


def _too_even(tallies: Sequence[LayerTally]) -> Iterator[Test]:
    """Stratified and quasi-random draws fill a histogram more evenly than chance does: Pearson's test, reversed."""
    edges = (np.arange(0x7F800000 >> HISTOGRAM_SHIFT, dtype=np.uint32) << HISTOGRAM_SHIFT).view(np.float32)
    for scope, layer, where, members in levels(tallies):
        shares = np.diff(members[0].noise.law.cdf(edges.astype(np.float64)))
        counts = np.sum([t.histogram for t in members], axis=0).reshape(2, -1)  # positive, then negative
        expected = shares * counts.sum()
        full = np.flatnonzero(expected >= _FULL_BIN)
        errors = np.square(counts[:, full] - expected[full]) / expected[full]
        p = too_small_p(float(errors.sum()) / (errors.size - 1), errors.size - 1) if len(full) > 5 else 1.0
        finding = (
            f"Independence: the noise {where} follows its distribution more closely than independent draws do. "
            "Is it stratified or quasi-random?"
        )
        yield Test("independence/even", scope, layer, p, finding)


def _features(tallies: Sequence[LayerTally]) -> Iterator[Test]:
    for scope, layer, where, members in levels(tallies):
        products, squares = (
            sum(t.sums[f"feature {part}"] for t in members) for part in ("products", "squares")
        )
        totals = pooled(members)
        clipped = members[0].noise.clip_norm is not None
        allowance = (
            np.sqrt(totals.count) * totals.mean_square_gap / 8 + clipped * np.sqrt(totals.square_gaps) / 2
        )
        finding = (
            f"Independence: the residual {where} {'grows' if products > 0 else 'falls'} with the features. Were "
            "they rescaled or clipped in a way that is not declared, or are the two sets in different orders?"
        )
        yield Test(
            "independence/features", scope, layer, float(symmetric_p(products, squares, allowance)), finding
        )


def check_independence(tallies: Sequence[LayerTally]) -> Iterator[Test]:
    """Yield the tests for noise that is shared, repeated, normalised, cancelling or tied to the features."""
    noised = [tally for tally in tallies if tally.ratio > 0]
    yield from _neighbours(noised)
    yield from check_repeats(noised)
    yield from _features(noised)
    yield from _constraints(noised)
    yield from check_pooling(noised)
    yield from _too_even(noised)
    if len(noised) > 1:
        length = min(tally.block.size for tally in noised)
        streams = np.sign(np.stack([tally.block.ravel()[:length] for tally in noised]))
        yield _pairs(streams, "pooled", None, lambda index: f"layer {noised[index].name}")
    for tally in noised:
        yield from _structure(tally)
