"""Does the noise cancel when values are pooled? A server that averages them then sees less noise than is declared.

For a pool of independent values, the square of their sum over the sum of their squares is 1 on average, at any
scale. Noise that cancels within small pools does so in the larger ones that hold them, wherever those begin. So pools
that double in size find mini-batches and windows of every size.
"""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from scipy import fft

from bodhi_exp.audit.checks.base import Test, levels, pooled
from bodhi_exp.audit.checks.spanning import SpanningSample
from bodhi_exp.audit.checks.tally import LayerTally
from bodhi_exp.audit.checks.totals import symmetric_p
from bodhi_exp.mechanisms.families import Floats

_CHANNELS_POOLED = 1 << 15  # values in which runs of channels are pooled


class Pools(NamedTuple):
    """How many pools of one kind there are, and the sum of their ratios."""

    number: int
    ratios: float

    @classmethod
    def of(cls, sums: Floats) -> "Pools":
        """Take each pool's sum and its sum of squares, shape (2, ...). A pool with no noise is left out."""
        totals, squares = sums
        ratios = np.square(totals) / np.maximum(squares, 1e-300)
        return cls(int(np.count_nonzero(squares)), float(ratios.sum()))


def too_small_p(mean: float, number: float) -> float:
    """Bound the chance that `number` chi-square values of one degree have so small a mean (Chernoff).

    The bound holds for pools' ratios too, which vary less than chi-square values do.
    """
    if mean >= 1:
        return 1.0
    return math.exp(number / 2 * (math.log(max(mean, 1e-300)) + 1 - mean))


def _with_squares(values: Floats) -> Floats:
    wide = values.astype(np.float64)
    return np.stack([wide, np.square(wide)])


def _starts(labels: Any) -> Any:
    return np.flatnonzero(np.diff(labels, prepend=labels[0] - 1))


def _runs(sums: Floats, groups: Any) -> Iterator[tuple[int, Floats]]:
    """Yield each size 2, 4, 8 and so on, with the sums over runs of so many rows, until a run is a whole group.

    Args:
        sums: Shape (2, rows, columns).
        groups: Each row's group, which no run leaves. A group's rows are together.
    """
    starts = _starts(groups)
    ranks = np.arange(len(groups)) - np.repeat(starts, np.diff(starts, append=len(groups)))
    size = 1
    while ranks.any():
        firsts = np.flatnonzero(ranks % 2 == 0)
        size, sums, ranks = 2 * size, np.add.reduceat(sums, firsts, axis=1), ranks[firsts] // 2
        yield size, sums


def _over_vectors(sums: Floats, origins: Any) -> Iterator[tuple[str, Floats]]:
    """Yield the ways to pool rows of shape (2, vectors, columns), each with its pools' sums."""
    images, positions = origins.T
    of_an_image = " of an image" if images[0] >= 0 else ""
    for size, pools in _runs(sums, images):
        yield f"up to {size:,} vectors{of_an_image}", pools
    by_image = np.add.reduceat(sums, _starts(images), axis=1)
    if by_image.shape[1] == 1:
        return
    for size, pools in _runs(by_image, np.zeros(by_image.shape[1])):
        yield f"all vectors of up to {size:,} images", pools
    order = np.argsort(positions, kind="stable")
    for size, pools in _runs(sums[:, order], positions[order]):
        yield f"one position in up to {size:,} images", pools


def sample_pools(sample: SpanningSample) -> dict[str, Pools]:
    """Return a sample's pools over vectors and images, by the words for what each one averages."""
    vectors = sample.vector_sums[..., None]
    found = {
        "all vectors": Pools.of(sample.channel_sums),
        "all channels": Pools.of(vectors),
        "all values": Pools.of(sample.channel_sums.sum(axis=1)),
    }
    for words, sums in _over_vectors(_with_squares(sample.values), sample.origins):
        found[words] = Pools.of(sums)
    for words, sums in _over_vectors(vectors, sample.origins):
        found[f"all channels and {words}"] = Pools.of(sums)
    return found


def _poolings(tally: LayerTally) -> dict[str, Pools]:
    found = sample_pools(tally.spanning)
    channels = _with_squares(tally.block[: math.ceil(_CHANNELS_POOLED / tally.dim)].T)
    for size, sums in _runs(channels, np.zeros(tally.dim)):
        found[f"up to {size:,} channels"] = Pools.of(sums)
    return found


def _over_layers(tallies: Sequence[LayerTally]) -> dict[str, Pools]:
    """Pool the same channel of the same vector, in the layers that are equally wide."""
    found = {}
    for dim in sorted({tally.dim for tally in tallies}):
        members = [tally for tally in tallies if tally.dim == dim]
        images, positions = np.vstack([tally.block_origins for tally in members]).T
        places = images * (positions.max() + 1) + positions
        order = np.argsort(places, kind="stable")
        starts = _starts(places[order])
        shared = np.diff(starts, append=len(order)) > 1
        if shared.any():
            stride = math.ceil(len(members) * members[0].block.size / (8 * _CHANNELS_POOLED))
            values = np.vstack([tally.block[:, ::stride] for tally in members])[order]
            sums = np.add.reduceat(_with_squares(values), starts, axis=1)[:, shared]
            found[f"the layers of width {dim}"] = Pools.of(sums)
    return found


def most_cancelled(poolings: Sequence[dict[str, Pools]], rounding: float) -> tuple[float, str, float]:
    """Join some layers' pools, and return the corrected p-value, the words and the mean ratio of the most suspect.

    Args:
        rounding: The variance of the rounding errors, within which a sum can be 0 by chance.
    """
    joined: dict[str, Any] = defaultdict(lambda: np.zeros(2))
    for layer in poolings:
        for words, pools in layer.items():
            joined[words] += pools
    found = [
        (too_small_p(ratios / number + rounding, number) * len(joined), words, ratios / number)
        for words, (number, ratios) in joined.items()
        if number
    ]
    return min(found, default=(1.0, "", 1.0), key=lambda one: (one[0], one[2]))


def cancelling_finding(where: str, words: str, ratio: float) -> str:
    """Return what to tell the user of the pools that `most_cancelled` found."""
    return (
        f"Independence: the noise {where} cancels. Its mean over {words} has {ratio:.2g} times the variance "
        "that independent noise leaves. Is it centred, stratified or drawn in opposite pairs?"
    )


def _far_apart(tally: LayerTally) -> Test:
    """Test the distance at which two vectors' signs agree most, or least, as with antithetic draws."""
    signs = np.sign(tally.spanning.values.T)
    count = signs.shape[1]
    length = fft.next_fast_len(2 * count, real=True)

    def products(rows: Floats) -> Any:
        power = np.square(np.abs(fft.rfft(rows, length))).sum(axis=0, dtype=np.float64)
        return fft.irfft(power, length)[1:count].round()

    agreement, pairs = products(signs), np.maximum(products(np.abs(signs)), 1)
    p = symmetric_p(agreement, pairs)
    index = int((np.square(agreement) / pairs).argmax())
    finding = (
        f"Independence: the noise on vectors that are {index + 1:,} apart in layer {tally.name} has the same sign "
        f"{0.5 + agreement[index] / pairs[index] / 2:.1%} of the time, not half."
    )
    return Test(
        "independence/distant", "layer", tally.name, float(p[index]) * len(p), finding, explanatory=-1
    )


def check_pooling(tallies: Sequence[LayerTally]) -> Iterator[Test]:
    """Yield the tests for noise that cancels over vectors, images, channels or layers."""
    poolings = {tally.name: _poolings(tally) for tally in tallies}
    for scope, layer, where, members in levels(tallies):
        found = [poolings[tally.name] for tally in members]
        if layer is None:
            found.append(_over_layers(members))
        totals = pooled(members)
        rounding = float(totals.square_gaps) / max(float(totals.squares), 1e-30) / 12
        p, words, ratio = most_cancelled(found, rounding)
        yield Test("independence/cancelling", scope, layer, p, cancelling_finding(where, words, ratio))
    for tally in tallies:
        # Too coarse a gap ties a residual's sign to its feature, and features may repeat.
        if tally.vectors > 1 and tally.sums["coarse"] <= 0.01 * tally.vectors * tally.dim:
            yield _far_apart(tally)
