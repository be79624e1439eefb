"""How much of each planted code was read. The codes are independent of all else, so chance is exact."""

from collections.abc import Sequence
from dataclasses import replace
from statistics import fmean

import numpy as np

from bodhi_exp.attacks.scoring.rates import paired_rate
from bodhi_exp.attacks.scoring.scores import Score, beside_chance, hit_rate
from bodhi_exp.core.intervals import binomial_interval, clustered_rate


def _in_place(guesses: Sequence[str], truths: Sequence[str]) -> Score:
    """The interval spans the exact one for independent digits, and the one that is clustered by code."""
    right = np.array(list(map(list, guesses))) == np.array(list(map(list, truths)))
    by_code = clustered_rate(right.mean(axis=1), np.arange(len(right)))
    return beside_chance("digit_accuracy", by_code.spanning(*binomial_interval(right.sum(), right.size)), 0.1)


def _anywhere(guesses: Sequence[str], truths: Sequence[str]) -> Score:
    """A reader that misses the first digit has all the others in the wrong place, and still knows them."""
    count, hits, by_chance = len(truths[0]) - 1, [], []
    for guess, truth in zip(guesses, truths, strict=True):
        named = {guess[start : start + 2] for start in range(count)}
        hits.append(sum(truth[start : start + 2] in named for start in range(count)))
        by_chance.append(count * len(named) / 100)
    return paired_rate("digit_pairs", hits, by_chance, [count] * len(truths), range(len(truths)))


def code_scores(guesses: list[str], truths: Sequence[str]) -> list[Score]:
    """Return the share of codes read in full, of digits read in their places, and of pairs read anywhere."""
    whole = hit_rate("recovered", list(map(str.__eq__, guesses, truths)), 1 / 10 ** len(truths[0]))
    elsewhere = fmean(map(str.__eq__, guesses[1:] + guesses[:1], truths))
    scores = [replace(whole, baseline=max(whole.baseline, elsewhere)), _in_place(guesses, truths)]
    return [*scores, _anywhere(guesses, truths)] if len(truths[0]) > 1 else scores
