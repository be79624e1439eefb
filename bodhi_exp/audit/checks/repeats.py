"""Is any noise used twice? Signatures cover every vector. A closer look, which bears rounding, covers the first."""

import math
from collections.abc import Iterator, Sequence

import numpy as np
import pandas as pd
from scipy.spatial import KDTree

from bodhi_exp.audit.checks.base import Test, name_several, name_vector
from bodhi_exp.audit.checks.rounding import NEGLIGIBLE_GAP
from bodhi_exp.audit.checks.signatures import BITS
from bodhi_exp.audit.checks.tally import LEADING_VALUES, LayerTally
from bodhi_exp.mechanisms.families import Floats

NEAR_REPEATS = "independence/near repeats"  # it takes the scale to be the same everywhere
_ENOUGH_TO_FIT_SCALE = 32


def _same_signatures(tallies: Sequence[LayerTally]) -> Test:
    codes = np.concatenate([part for tally in tallies for part in tally.signatures.codes])
    repeats = np.flatnonzero(pd.Series(codes, copy=False).duplicated())
    if not len(repeats):
        return Test("independence/repeats", "vector", None, 1.0, "")
    origins = np.concatenate([part for tally in tallies for part in tally.signatures.origins])
    ends = np.cumsum([sum(map(len, tally.signatures.codes)) for tally in tallies])
    first, second = (
        f"{name_vector(origins[index])} in layer {tallies[int(np.searchsorted(ends, index, 'right'))].name}"
        for index in (int((codes == codes[repeats[0]]).argmax()), repeats[0])
    )
    images = np.unique(origins[repeats, 0])
    places = f" The repeats are in {name_several('image', images)}." if images[0] >= 0 else ""
    finding = (
        f"Independence: {first} has the same noise as {second}, or its opposite.{places} Is a seed reused?"
    )
    expected = len(codes) ** 2 * max(tally.signatures.agreement for tally in tallies) ** BITS
    p = expected / len(repeats)  # Markov's inequality
    return Test("independence/repeats", "vector", None, p, finding, explanatory=2)


def _closest_pair(points: Floats, resolution: float) -> tuple[float, int, int, int]:
    """Look for points in the unit cube that are too close to be independent.

    Returns:
        The p-value, the two closest points, and how many points have a clear twin.
    """
    count, dim = points.shape
    if count < 2:
        return 1.0, 0, 0, 0
    pairs = count * (count - 1) / 2
    # Exact copies would make the tree quadratic.
    points = points + np.random.default_rng(0).random(points.shape) * 1e-9
    reach = (0.01 / pairs) ** (1 / dim) / 2
    tree = KDTree(points, balanced_tree=False, compact_nodes=False)
    distances, neighbours = tree.query(points, k=[2], p=np.inf, distance_upper_bound=reach)
    p = pairs * (2 * np.minimum(distances[:, 0] + resolution, 1)) ** dim
    first = int(p.argmin())
    return float(p[first]), first, min(int(neighbours[first, 0]), count - 1), int((p < 1e-3).sum())


def _uniform(tally: LayerTally, residuals: Floats) -> Floats:
    return tally.noise.law.cdf(residuals.astype(np.float64) / tally.ratio)


def _resolution(tally: LayerTally) -> float:
    """Negligible gaps are not smoothed over, so residuals can tie at that distance."""
    return min(math.sqrt(tally.totals.mean_square_gap), NEGLIGIBLE_GAP) / tally.ratio


def _close_vectors(tallies: Sequence[LayerTally]) -> Iterator[Test]:
    for width in sorted({min(tally.dim, LEADING_VALUES) for tally in tallies}):
        members = [tally for tally in tallies if min(tally.dim, LEADING_VALUES) == width]
        parts = [(tally, *part) for tally in members for part in tally.leading]
        points = np.vstack([_uniform(tally, values) for tally, values, _ in parts])
        if len(points) < 2:
            continue
        origins = np.vstack([origin for _, _, origin in parts])
        layers = np.repeat([tally.name for tally, _, _ in parts], [len(values) for _, values, _ in parts])
        p, *pair, twins = _closest_pair(points, max(map(_resolution, members)))
        first, second = (f"{name_vector(origins[index])} in layer {layers[index]}" for index in pair)
        finding = (
            f"Independence: {first} has the same noise as {second}; at least {max(twins, 2):,} vectors share "
            "theirs. Is a seed reused?"
        )
        yield Test(NEAR_REPEATS, "vector", None, p, finding, explanatory=1)


def _close_channels(tally: LayerTally) -> Test:
    values = tally.block[:LEADING_VALUES].T
    (channels,) = np.nonzero((values != 0).all(axis=1))
    p, *pair, _ = _closest_pair(_uniform(tally, values[channels]), _resolution(tally))
    names = " and ".join(map(str, sorted(channels[pair]))) if len(channels) else ""
    finding = f"Independence: channels {names} in layer {tally.name} have the same noise."
    return Test(NEAR_REPEATS, "channel", tally.name, p, finding, explanatory=1)


def _correlated_vectors(tally: LayerTally) -> Iterator[Test]:
    if closest := tally.coarse.closest(tally.noise.law, tally.ratio):
        p, first, second = closest
        finding = (
            f"Independence: {name_vector(first)} and {name_vector(second)} in layer {tally.name} have the same "
            "noise, up to rounding. Is a seed reused?"
        )
        yield Test(NEAR_REPEATS, "vector", tally.name, p, finding, explanatory=1)


def check_repeats(tallies: Sequence[LayerTally]) -> Iterator[Test]:
    """Yield the tests for vectors or channels that have the same noise, exactly or up to rounding."""
    if tallies:
        yield _same_signatures(tallies)
    fitted = [tally for tally in tallies if tally.totals.count >= _ENOUGH_TO_FIT_SCALE]
    yield from _close_vectors(fitted)
    yield from map(_close_channels, fitted)
    for tally in fitted:
        yield from _correlated_vectors(tally)
