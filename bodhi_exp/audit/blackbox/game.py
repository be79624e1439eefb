"""Choosing a pair, a score and a threshold on some draws, and counting their errors on fresh ones."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np
from torch import Tensor

from bodhi_exp.audit.blackbox.bounds import Bound, upper_rate
from bodhi_exp.audit.blackbox.draws import Sampler
from bodhi_exp.audit.blackbox.inputs import Pair
from bodhi_exp.audit.blackbox.scores import Moments, Score, scores
from bodhi_exp.core.arrays import all_finite
from bodhi_exp.core.errors import require


@dataclass(frozen=True)
class Aim:
    """What a test is chosen for: the highest bound on "epsilon" or "mu", at error rates `caution` standard errors up.

    Args:
        share: Its part of that budget's error rate.
    """

    budget: str
    formula: Bound
    caution: float = 3.0
    share: float = 1.0


@dataclass(frozen=True)
class Test:
    """It names the input `positive` (0 or 1) where `sign` times the score is above the threshold.

    Args:
        promise: The bound that it can be expected to give, at the least.
    """

    pair: Pair
    name: str
    score: Score
    sign: int
    threshold: float
    positive: int
    promise: float

    def fires(self, outputs: Tensor) -> int:
        return int((self.sign * self.score(outputs).double() > self.threshold).sum())


@dataclass(frozen=True)
class Look:
    """What some draws showed of one pair: its outputs' moments, and the best test for each aim."""

    pair: Pair
    moments: Moments
    tests: Mapping[Aim, Test]
    finite: bool


@dataclass(frozen=True)
class Count:
    """A test's errors in `trials` fresh draws of each input."""

    test: Test
    false_positives: int
    false_negatives: int
    trials: int

    def bound(self, formula: Bound, alpha: float) -> float:
        errors = self.false_positives, self.false_negatives
        return float(formula(*(upper_rate(count, self.trials, alpha) for count in errors)))


def _cautious(rates: np.ndarray, count: int, caution: float) -> np.ndarray:
    """Wilson's upper limit, which is quick for every threshold at once."""
    weight = caution**2 / count
    upper = (rates + weight / 2 + np.sqrt(weight * rates * (1 - rates) + weight**2 / 4)) / (1 + weight)
    return np.asarray(np.minimum(upper, 1))


def _tests(
    pair: Pair, name: str, score: Score, sides: Sequence[Tensor], aims: Sequence[Aim]
) -> dict[Aim, Test]:
    """Return the score's best test for each aim, of either tail and for either input."""
    values = [np.sort(np.nan_to_num(score(side).double().numpy())) for side in sides]
    levels, count = np.unique(np.concatenate(values)), len(values[0])
    cuts = np.concatenate([levels[:-1] / 2 + levels[1:] / 2, levels[-1:]])
    below = np.stack([np.searchsorted(side, cuts, "right") / count for side in values])
    best = {}
    for aim in aims:
        rates = _cautious(np.stack([below, 1 - below]), count, aim.caution)  # (below or above, input, cut)
        # By sign and by the positive input: the other input's rate in the tail, and its own outside it.
        promises = aim.formula(rates[:, ::-1], rates[::-1])
        above, positive, cut = map(int, np.unravel_index(promises.argmax(), promises.shape))
        sign = 1 if above else -1
        best[aim] = Test(pair, name, score, sign, sign * float(cuts[cut]), positive, float(promises.max()))
    return best


def look(sampler: Sampler, pair: Pair, count: int, aims: Sequence[Aim], *, thorough: bool) -> Look:
    """Fit the scores on a third of `count` draws of each input, and choose among them on the rest."""
    known, unseen = (
        [sampler.draw(value, size) for value in (pair.first, pair.second)]
        for size in (count // 3, count - count // 3)
    )
    widths = {side.shape[1] for side in (*known, *unseen)}
    require(
        (
            len(widths) == 1,
            f"The size of the mechanism's output varies, for {pair.words}: pad it to one size.",
        )
    )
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


def play(sampler: Sampler, tests: Mapping[Aim, Test], trials: int) -> dict[Aim, Count]:
    """Count each test's errors on draws that had no part in choosing it. Tests on one pair share those."""
    counts = {aim: Count(test, 0, trials, trials) for aim, test in tests.items()}
    for pair in dict.fromkeys(test.pair for test in tests.values()):
        for side, value in enumerate((pair.first, pair.second)):
            for outputs in sampler.batches(value, trials):
                for aim, old in counts.items():
                    if old.test.pair is pair and side == old.test.positive:
                        counts[aim] = replace(
                            old, false_negatives=old.false_negatives - old.test.fires(outputs)
                        )
                    elif old.test.pair is pair:
                        counts[aim] = replace(
                            old, false_positives=old.false_positives + old.test.fires(outputs)
                        )
    return counts
