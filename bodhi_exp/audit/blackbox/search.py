"""The distinguishing game as a whole: how to call the mechanism, which pair to play, and the errors made."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial

from bodhi_exp.audit.blackbox.draws import REFUSALS, BatchLayout, OutputSampler
from bodhi_exp.audit.blackbox.game import Aim, ErrorCounts, Look, look, play
from bodhi_exp.audit.blackbox.inputs import Pair, against_zeros, on_axis
from bodhi_exp.audit.blackbox.layouts import differs_alone, sharing_noise
from bodhi_exp.core.errors import InputError

_SEARCH_SHARE, _GLANCE, _FINALISTS = 0.2, 600, 3
_FEWEST_TRIALS = 1000  # where each takes a whole batch


@dataclass(frozen=True)
class GameResult:
    """The errors of the chosen tests on fresh draws, and what the search saw on its way to them.

    Args:
        glances, closer: The brief look at every pair that the mechanism took, and the long one at the best.
        layout: How the mechanism was called, if the search chose another way than batches of copies.
        recounted: Whether the errors were counted again with one input in each call.
    """

    counts: Mapping[Aim, ErrorCounts]
    glances: Sequence[Look]
    closer: Sequence[Look]
    refused: int
    layout: BatchLayout | None
    recounted: bool


def _glance(
    sampler: OutputSampler, pairs: Sequence[Pair], count: int, aims: Sequence[Aim]
) -> list[Look | Exception]:
    """Look briefly at every pair. A mechanism that checks its inputs' range may refuse some of our own."""
    looks: list[Look | Exception] = []
    for pair in pairs:
        try:
            looks.append(look(sampler, pair, min(count, _GLANCE), aims, thorough=False))
        except REFUSALS as error:
            if pair.kind == "given" or isinstance(error, InputError):
                raise
            looks.append(error)
    return looks


def _suspect_axes(looks: Sequence[Look], shape: Sequence[int]) -> list[Pair]:
    """Return pairs along the value with least noise, and along the one that follows its input most."""
    size = math.prod(shape)
    dense = [one.moments for one in looks if one.pair.kind == "diagonal" and len(one.moments.gap) == size]
    if not dense:
        return []
    found = {int(dense[0].variance.argmin()), int(dense[0].strength.argmax())}
    return [on_axis(shape, index) for index in sorted(found - {0, size - 1})]


def _screen(
    sampler: OutputSampler, pairs: Sequence[Pair], count: int, aims: Sequence[Aim], *, from_zeros: bool
) -> tuple[list[Look], int]:
    """Return a brief look at each pair that the mechanism takes, and how many it refused."""
    found = _glance(sampler, pairs, count, aims)
    axes = _suspect_axes([one for one in found if isinstance(one, Look)], pairs[0].first.shape)
    found += _glance(sampler, list(map(against_zeros, axes)) if from_zeros else axes, count, aims)
    if not (looks := [one for one in found if isinstance(one, Look)]):
        raise next(one for one in found if isinstance(one, Exception))
    return looks, len(found) - len(looks)


def _finalists(looks: Sequence[Look], aim: Aim) -> list[Pair]:
    """Return the best pairs, and the best of each kind: a brief look cannot see the tails, where some are best."""
    ranked = [one.pair for one in sorted(looks, key=lambda one: -one.tests[aim].promise)]
    return list(
        dict.fromkeys([*ranked[:_FINALISTS], *{pair.kind: pair for pair in reversed(ranked)}.values()])
    )


def _promise(looks: Sequence[Look], aim: Aim) -> float:
    return max(one.tests[aim].promise for one in looks)


def run_game(
    sampler: OutputSampler, pairs: Sequence[Pair], trials: int, aims: Sequence[Aim], *, from_zeros: bool
) -> GameResult:
    """Choose a test for each aim on a fifth of the trials, and count its errors on the rest."""
    search, screen = int(_SEARCH_SHARE * trials), partial(_screen, aims=aims, from_zeros=from_zeros)
    # Several calls in each look, so that a fixed seed shows, as the same batch again.
    sampler = replace(sampler, rows=min(sampler.rows, search // 3, _GLANCE // 3))
    looks, refused = screen(sampler, pairs, search)
    inputs = sorted(
        (one.pair.first for one in looks), key=lambda value: float(value.abs().sum().nan_to_num(math.inf))
    )
    if layout := sharing_noise(sampler, inputs[0]):
        trials = min(trials, max(_FEWEST_TRIALS, 2 * trials // layout.size))
        sampler, search = replace(sampler, layout=layout), int(_SEARCH_SHARE * trials)
        looks, refused = screen(sampler, pairs, search)
    elif differs_alone(sampler, inputs[-1]):
        alone = replace(sampler, layout=BatchLayout())
        others = screen(alone, pairs, search)
        if _promise(others[0], aims[0]) > _promise(looks, aims[0]):
            sampler, (looks, refused) = alone, others
    closer = [look(sampler, pair, search, aims, thorough=True) for pair in _finalists(looks, aims[0])]
    best = {aim: max((one.tests[aim] for one in closer), key=lambda test: test.promise) for aim in aims}
    counts = play(sampler, best, trials - search)
    if recounted := any(count.clustered for count in counts.values()):
        counts = play(replace(sampler, layout=BatchLayout()), best, trials - search)
    return GameResult(counts, looks, closer, refused, sampler.layout, recounted)
