"""Choosing a pair, a score and a threshold on some draws, and counting their errors on fresh ones."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
from scipy import special
from torch import Tensor

from bodhi_exp.audit.blackbox.bounds import Bound, upper_rate
from bodhi_exp.audit.blackbox.draws import OutputSampler
from bodhi_exp.audit.blackbox.inputs import Pair
from bodhi_exp.audit.blackbox.scores import Moments, ScoreFunction, scores
from bodhi_exp.core.arrays import all_finite
from bodhi_exp.core.errors import InputError

_DISPERSION_FORGIVEN = 1.15  # with about one error in a call, the statistic is so much larger by itself


@dataclass(frozen=True)
class Aim:
    """What a test is chosen for: the highest lower bound on the `budget`, "epsilon" or "mu".

    While choosing, the error rates are taken `caution` standard errors above those that were seen.

    Args:
        share: Its part of that budget's error rate.
    """

    budget: str
    formula: Bound
    caution: float = 3.0
    share: float = 1.0


@dataclass(frozen=True)
class Distinguisher:
    """A rule that guesses which of a pair's two inputs gave an output.

    It names the input `positive` (0 or 1) where `sign` times the score is above the threshold.

    Args:
        promise: The bound that it can be expected to give, at the least.
        mirror: A second test, which names the other input at or below this. A budget binds both, and so also the
            means of their error rates, for which every draw counts twice.
    """

    pair: Pair
    name: str
    score: ScoreFunction
    sign: int
    threshold: float
    positive: int
    promise: float
    mirror: float | None = None

    def errors(self, outputs: Tensor, side: int) -> tuple[int, int]:
        """Return the false positives and the false negatives among some outputs of one input."""
        values = self.sign * self.score(outputs).double()
        fired = int((values > self.threshold).sum())
        mirrored = 0 if self.mirror is None else int((values <= self.mirror).sum())
        if side == self.positive:
            return mirrored, len(values) - fired
        return fired, 0 if self.mirror is None else len(values) - mirrored


@dataclass(frozen=True)
class Look:
    """What some draws showed of one pair: its outputs' moments, and the best test for each aim."""

    pair: Pair
    moments: Moments
    tests: Mapping[Aim, Distinguisher]
    finite: bool


@dataclass(frozen=True)
class ErrorCounts:
    """A test's errors on fresh draws, each kind out of `trials`.

    Args:
        clustered: Whether the errors came in clusters, call by call, so that the draws were not independent.
    """

    test: Distinguisher
    false_positives: int
    false_negatives: int
    trials: int
    clustered: bool = False

    def bound(self, formula: Bound, alpha: float) -> float:
        """Return the lower bound that `formula` gives for these errors, which holds with chance 1 - alpha."""
        errors = self.false_positives, self.false_negatives
        return float(formula(*(upper_rate(count, self.trials, alpha) for count in errors)))


def _cautious(rates: np.ndarray, count: int, caution: float) -> np.ndarray:
    """Wilson's upper limit, which is quick for every threshold at once."""
    weight = caution**2 / count
    upper = (rates + weight / 2 + np.sqrt(weight * rates * (1 - rates) + weight**2 / 4)) / (1 + weight)
    return np.asarray(np.minimum(upper, 1))


def _tests(
    pair: Pair, name: str, score: ScoreFunction, sides: Sequence[Tensor], aims: Sequence[Aim]
) -> dict[Aim, Distinguisher]:
    """Return the score's best test for each aim, of either tail and for either input."""
    values = [np.sort(np.nan_to_num(score(side).double().numpy())) for side in sides]
    levels, count = np.unique(np.concatenate(values)), len(values[0])
    cuts = np.concatenate([levels[:-1] / 2 + levels[1:] / 2, levels[-1:]])
    below = np.stack([np.searchsorted(side, cuts, "right") / count for side in values])
    shares = below.mean(axis=0)
    # Each cut's mirror has as many values below it as the cut has above.
    mirrors = np.searchsorted(shares, 1 - shares - 1e-12).clip(max=max(len(cuts) - 2, 0))
    # How often each input is named as the positive one would be.
    both = (1 - below + below[::-1, mirrors]) / 2
    best = {}
    for aim in aims:
        rates = _cautious(np.stack([below, 1 - below]), count, aim.caution)  # (below or above, input, cut)
        # By sign and by the positive input: the other input's rate in the tail, and its own outside it.
        promises = aim.formula(rates[:, ::-1], rates[::-1])
        paired = aim.formula(*_cautious(np.stack([both[::-1], 1 - both]), 2 * count, aim.caution))
        promises = np.concatenate([promises, paired[None]])
        kind, positive, cut = map(int, np.unravel_index(promises.argmax(), promises.shape))
        sign, mirror = 1 if kind else -1, float(cuts[mirrors[cut]]) if kind == 2 else None
        best[aim] = Distinguisher(
            pair, name, score, sign, sign * float(cuts[cut]), positive, float(promises.max()), mirror
        )
    return best


def look(sampler: OutputSampler, pair: Pair, count: int, aims: Sequence[Aim], *, thorough: bool) -> Look:
    """Fit the scores on a third of `count` draws of each input, and choose among them on the rest."""
    known, unseen = (
        [sampler.draw(value, size) for value in (pair.first, pair.second)]
        for size in (count // 3, count - count // 3)
    )
    widths = {side.shape[1] for side in (*known, *unseen)}
    if len(widths) != 1:
        raise InputError(f"The size of the mechanism's output varies, for {pair.words}: pad it to one size.")
    change = (pair.second - pair.first).flatten()
    found = [
        _tests(pair, name, score, unseen, aims)
        for name, score in scores(known[0], known[1], change, thorough=thorough)
    ]
    # A special score must clearly beat the plain ones, for the likely cause rests on it.
    tests = {
        aim: max(
            (one[aim] for one in found), key=lambda test: test.promise * (1 if test.name == "shift" else 0.9)
        )
        for aim in aims
    }
    return Look(pair, Moments.of(*unseen), tests, all(map(all_finite, unseen)))


def _clustered(errors: np.ndarray, sizes: np.ndarray) -> bool:
    """Tell whether one kind of error varies between calls more than independent rows allow: a G-test."""
    rate = errors.sum() / sizes.sum()
    deviance = special.rel_entr(errors, sizes * rate) + special.rel_entr(sizes - errors, sizes * (1 - rate))
    return len(sizes) > 1 and special.chdtrc(len(sizes) - 1, 2 * deviance.sum() / _DISPERSION_FORGIVEN) < 1e-3


def play(sampler: OutputSampler, tests: Mapping[Aim, Distinguisher], trials: int) -> dict[Aim, ErrorCounts]:
    """Count each test's errors on draws that had no part in choosing it. Tests on one pair share those."""
    calls: dict[Aim, tuple[list[tuple[int, int, int]], ...]] = {aim: ([], []) for aim in tests}
    for pair in dict.fromkeys(test.pair for test in tests.values()):
        for side, value in enumerate((pair.first, pair.second)):
            for outputs in sampler.batches(value, trials):
                for aim in (aim for aim, test in tests.items() if test.pair is pair):
                    calls[aim][side].append((*tests[aim].errors(outputs, side), len(outputs)))
    counts = {}
    for aim, test in tests.items():
        sides = [np.array(side).T for side in calls[aim]]
        positives, negatives, _ = map(int, np.hstack(sides).sum(axis=1))
        clustered = not sampler.layout and any(
            _clustered(kind, side[2]) for side in sides for kind in side[:2]
        )
        counts[aim] = ErrorCounts(
            test, positives, negatives, trials * (1 if test.mirror is None else 2), clustered
        )
    return counts
