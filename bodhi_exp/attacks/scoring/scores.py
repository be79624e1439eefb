"""An attack's scores beside their baselines, with intervals over images."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray
from scipy import special

from bodhi_exp.core.intervals import (
    Estimate,
    binomial_interval,
    bounded_ratio,
    clustered_difference,
    clustered_mean,
)
from bodhi_exp.core.streams import stream

LEAKS, NOT_DETECTED, NO_CONCLUSION = "leaks", "not detected", "no conclusion"
_RESAMPLES, _PERMUTATIONS = 1000, 199
# Two images in different folds meet twice, each as the other's example. That at most doubles a score's variance.
_CROSS_FITTED = 2**0.5
_FALSE_POSITIVE_RATES = {"tpr_at_10": 0.1, "tpr_at_1": 0.01}


@dataclass(frozen=True)
class Score:
    """One measure of an attack's success, with its 95% interval and its baseline.

    Args:
        baseline: What an attacker with no information gets.
        lead: The score less the best baseline, paired by image.
        margin: A smaller lead is too slight to count.
        resamples: The score in each bootstrap sample of the images, if it has those.
        outcomes: Each victim's own score, if the victims are independent.
        unseen: How much of the score may rest on kinds of image that the sample lacks, which resampling cannot show.
    """

    name: str
    estimate: Estimate
    baseline: float
    lead: Estimate
    margin: float = 0.0
    resamples: NDArray[Any] | None = field(default=None, compare=False, repr=False)
    outcomes: NDArray[Any] | None = field(default=None, compare=False, repr=False)
    unseen: float = field(default=0.0, compare=False, repr=False)

    @property
    def works(self) -> bool:
        """Whether the attack beats its baseline: the lead's whole interval lies above the margin."""
        return self.lead.low > self.margin

    def metrics(self) -> dict[str, float]:
        """Return the value, the baseline and the lead, with the ends of their intervals, by metric name."""
        figures = self.estimate.named(self.name) | {f"{self.name}_baseline": self.baseline}
        return figures | self.lead.named(f"{self.name}_lead")


def beside_chance(name: str, estimate: Estimate, chance: float) -> Score:
    """Return a score whose baseline is a known constant, so that the lead's interval is the estimate's."""
    return Score(name, estimate, chance, Estimate(*(value - chance for value in estimate)))


def _widened(estimate: Estimate, factor: float) -> Estimate:
    return Estimate(*(estimate.value + factor * (end - estimate.value) for end in estimate))


def accuracy(right: ArrayLike, clusters: ArrayLike) -> Estimate:
    """Return a cross-fitted classifier's accuracy, with an exact interval for half as many independent clusters."""
    value, count = float(np.mean(np.asarray(right))), len(np.unique(np.asarray(clusters))) / _CROSS_FITTED**2
    return Estimate(value, *binomial_interval(value * count, count))


def hit_rate(name: str, hits: Sequence[bool], chance: float) -> Score:
    """Score the share of independent victims that were guessed right, with an exact binomial interval."""
    estimate = Estimate(sum(hits) / len(hits), *binomial_interval(sum(hits), len(hits)))
    return replace(beside_chance(name, estimate, chance), outcomes=np.asarray(hits, bool))


def balanced_hit_rate(name: str, hits: Sequence[bool], classes: Sequence[str]) -> Score:
    """Return the mean of each class's hit rate, for which chance is the same however common a class is."""
    _, place, sizes = np.unique(np.asarray(classes), return_inverse=True, return_counts=True)
    weights = 1 / (len(sizes) * sizes[place])
    value = min(1.0, float(weights @ np.asarray(hits)))
    count = 1 / float(weights @ weights) / _CROSS_FITTED**2
    estimate = Estimate(value, *binomial_interval(value * count, count))
    return beside_chance(name, estimate, 1 / len(sizes))


def paired_mean(name: str, values: ArrayLike, baselines: ArrayLike, margin: float = 0.0) -> Score:
    """Score the mean of one value per image, beside the baseline's on the same images.

    An attacker can fall back on its baseline, so the lead's interval always reaches up to 0.
    """
    ours, theirs = np.asarray(values, float), np.asarray(baselines, float)
    images = np.arange(len(ours))
    lead = clustered_difference(ours, theirs, images)
    return Score(
        name,
        clustered_mean(ours, images),
        float(theirs.mean()),
        lead._replace(high=max(lead.high, 0.0)),
        margin,
        outcomes=ours,
    )


def beside_partners(name: str, own: ArrayLike, swapped: ArrayLike, pairs: ArrayLike) -> Score:
    """Score the mean of one value per victim, beside the values when the victims of each pair swap their guesses.

    What is due to a guess alone, or to a victim alone, cancels within a pair. So the intervals are over pairs.
    """
    ours, theirs = np.asarray(own, float), np.asarray(swapped, float)
    lead = clustered_difference(ours, theirs, pairs)
    lead = lead._replace(high=max(lead.high, 0.0))
    return Score(name, clustered_mean(ours, pairs), float(theirs.mean()), lead, outcomes=ours)


def _ranking(
    truth: NDArray[np.bool_], scores: NDArray[Any], weights: NDArray[Any]
) -> dict[str, NDArray[Any]]:
    """Return the AUC and the true-positive rates of each row. Every argument has shape (rows, n) or (1, n)."""
    order = np.argsort(-scores, axis=1, kind="stable")
    last_of_tie = np.diff(np.take_along_axis(scores, order, 1), append=-np.inf) != 0

    def rate(side: NDArray[np.bool_]) -> NDArray[Any]:
        counts = np.take_along_axis(weights * side, order, 1).cumsum(axis=1)
        counts = np.minimum.accumulate(np.where(last_of_tie, counts, np.inf)[:, ::-1], axis=1)[:, ::-1]
        return np.pad(counts / counts[:, -1:], ((0, 0), (1, 0)))

    tpr, fpr = rate(truth), rate(~truth)
    rates = {
        name: np.where(fpr <= most + 1e-12, tpr, 0).max(axis=1)
        for name, most in _FALSE_POSITIVE_RATES.items()
    }
    return {"auc": np.asarray(np.trapezoid(tpr, fpr, axis=1)), **rates}


def _figures(labels: NDArray[Any], scores: NDArray[Any], weights: NDArray[Any]) -> dict[str, NDArray[Any]]:
    """Score each row of labels, of scores (which have a last axis of classes) or of weights."""
    count, right = scores.shape[-1], scores.argmax(axis=-1) == labels
    ranked = range(count) if count > 2 else [1]
    rankings = [_ranking(labels == c, scores[..., c], weights) for c in ranked]
    in_class = [weights * (labels == c) for c in range(count)]
    recalls = [(own * right).sum(axis=1) / own.sum(axis=1) for own in in_class]
    means = {name: np.mean([ranking[name] for ranking in rankings], axis=0) for name in rankings[0]}
    return means | {"balanced_accuracy": np.mean(recalls, axis=0)}


def _percentiles(values: NDArray[Any]) -> Estimate:
    return Estimate(float(values[0]), *np.quantile(values[1:], [0.025, 0.975]).tolist())


def _permutations(
    labels: NDArray[Any], clusters: NDArray[Any], folds: NDArray[Any], rng: np.random.Generator
) -> NDArray[Any]:
    """Return the labels shuffled within each fold: by whole clusters, where each cluster has one label."""
    has_one_label = len(set(zip(clusters, labels, strict=True))) == clusters.max() + 1
    units = clusters if has_one_label else np.arange(len(labels))
    first = np.unique(units, return_index=True)[1]
    shuffled = np.tile(labels[first], (_PERMUTATIONS, 1))
    for fold in np.unique(folds):
        shuffled[:, folds[first] == fold] = rng.permuted(shuffled[:, folds[first] == fold], axis=1)
    return shuffled[:, units]


def classification(
    labels: ArrayLike,
    scores: ArrayLike,
    clusters: ArrayLike,
    *,
    refit: Callable[[NDArray[Any]], NDArray[Any]] | None = None,
    folds: ArrayLike | None = None,
    seed: int = 0,
) -> list[Score]:
    """Return the AUC, the balanced accuracy, and the TPR at each FPR that the sample can resolve.

    With more than two classes, each is ranked against the rest and the figures are averaged. Intervals come from
    resampling clusters. Each is widened by as much as refitting widens the scores under shuffled labels, and holds
    chance whenever those scores hold the observed one.

    Args:
        labels: Class numbers from 0, shape (n,). Every class occurs.
        scores: Shape (n, classes).
        clusters: Each example's image or identity.
        refit: For a cross-fitted classifier: from labellings, shape (labellings, n), to its scores under each.
        folds: Each example's fold, within which labels are shuffled. With no `refit`, the widening is the most
            that cross-fitting can need.
    """
    truth, ours = np.asarray(labels), np.asarray(scores, float)
    cluster = np.unique(np.asarray(clusters), return_inverse=True)[1]
    count, classes = cluster.max() + 1, ours.shape[1]
    # The Bayesian bootstrap, in which no class can go missing from a resample.
    draws = stream(seed, "bootstrap").standard_exponential((_RESAMPLES, count))
    weights = np.vstack([np.ones(count), draws])[:, cluster]
    sizes = [min(len(set(cluster[side])) for side in (truth == c, truth != c)) for c in range(classes)]
    perfect = float(np.mean([binomial_interval(size, size)[0] for size in sizes]))
    negatives = min(len(set(cluster[truth != c])) for c in (range(classes) if classes > 2 else [1]))
    figures = _figures(truth[None], ours[None], weights)

    within = np.zeros(len(truth)) if folds is None else np.asarray(folds)
    shuffled = _permutations(truth, cluster, within, stream(seed, "permutations"))
    fixed = _figures(shuffled, ours[None], weights[:1])
    null = _figures(shuffled, refit(shuffled), weights[:1]) if refit else fixed
    student = special.stdtrit(count - 1, 0.975) / special.ndtri(0.975)

    def score(name: str, chance: float) -> Score:
        refitting = null[name].std() / fixed[name].std() if fixed[name].std() > 1e-9 else 1
        if refit is None and folds is not None:
            refitting = _CROSS_FITTED
        value, low, high = _widened(_percentiles(figures[name]), float(student * max(1, refitting)))
        # Resampling cannot see the doubt in a perfect or a tiny sample: allow for as many independent pairs.
        low, high = min(low, perfect), max(high, 1 - perfect)
        rarer = min(np.sum(null[name] >= value - 1e-9), np.sum(null[name] <= value + 1e-9))
        if (1 + rarer) / (1 + _PERMUTATIONS) > 0.025:
            low, high = min(low, chance), max(high, chance)
        estimate = Estimate(value, low, high).within(0, 1)
        return replace(beside_chance(name, estimate, chance), resamples=figures[name], unseen=1 - perfect)

    resolved = {name: rate for name, rate in _FALSE_POSITIVE_RATES.items() if negatives * rate >= 1}
    return [score(*pair) for pair in {"auc": 0.5, "balanced_accuracy": 1 / classes, **resolved}.items()]


def _resampled_change(score: Score, other: Score) -> tuple[Estimate, Estimate]:
    """Return a classifier's score less another's: as resampled, and with room for what the sample lacks."""
    assert score.resamples is not None and other.resamples is not None
    paired = _widened(_percentiles(score.resamples - other.resamples), _CROSS_FITTED)
    unseen = max(score.unseen, other.unseen)
    return paired, paired.spanning(paired.value - unseen, paired.value + unseen).within(-1, 1)


def lower_lead(usual: Estimate, cautious: Estimate) -> float:
    """Return the lower end of a lead: the cautious interval's, unless that hides a leak which the usual one shows."""
    shows_a_leak = 0 < usual.low < usual.value - 1e-9
    return usual.low if shows_a_leak and cautious.low <= 0 else cautious.low


def beside_rival(score: Score, rival: Score) -> Score:
    """Return a classifier's score with its lead over the better of chance and a rival on the same examples."""
    if rival.estimate.value <= score.baseline:
        return score
    paired, cautious = _resampled_change(score, rival)
    return replace(score, lead=cautious._replace(low=min(lower_lead(paired, cautious), score.lead.low)))


def change(score: Score, other: Score) -> Estimate:
    """Return a score less the same one in another setting. Where the victims can be paired, it has an interval."""
    if score.resamples is not None and other.resamples is not None:
        return _resampled_change(score, other)[1]
    if score.outcomes is None or other.outcomes is None or score.outcomes.shape != other.outcomes.shape:
        return Estimate(score.estimate.value - other.estimate.value, np.nan, np.nan)
    victims = len(score.outcomes)
    if score.outcomes.dtype == bool:
        return bounded_ratio(score.outcomes.astype(float) - other.outcomes, np.ones(victims), -1)
    return clustered_difference(score.outcomes, other.outcomes, np.arange(victims))
