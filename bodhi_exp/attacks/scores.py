"""An attack's scores beside their baselines, with intervals over images."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from bodhi_exp.core.intervals import binomial_interval
from bodhi_exp.core.streams import stream
from bodhi_exp.pruning.intervals import Estimate, clustered_mean

_RESAMPLES = 1000
_FALSE_POSITIVE_RATES = {"tpr_at_10": 0.1, "tpr_at_1": 0.01}


@dataclass(frozen=True)
class Score:
    """
    Args:
        baseline: What an attacker with no information gets.
        lead: The score less the best baseline, paired by image.
        margin: A smaller lead is too slight to count.
    """

    name: str
    estimate: Estimate
    baseline: float
    lead: Estimate
    margin: float = 0.0

    @property
    def works(self) -> bool:
        return self.lead.low > self.margin

    def metrics(self) -> dict[str, float]:
        figures = self.estimate.named(self.name) | {f"{self.name}_baseline": self.baseline}
        return figures | self.lead.named(f"{self.name}_lead")


def _less(estimate: Estimate, amount: float) -> Estimate:
    return Estimate(*(value - amount for value in estimate))


def hit_rate(name: str, hits: Sequence[bool], chance: float) -> Score:
    estimate = Estimate(sum(hits) / len(hits), *binomial_interval(sum(hits), len(hits)))
    return Score(name, estimate, chance, _less(estimate, chance))


def paired_mean(name: str, values: ArrayLike, baselines: ArrayLike, margin: float = 0.0) -> Score:
    """Score one value per image."""
    ours, theirs = np.asarray(values, float), np.asarray(baselines, float)
    images = np.arange(len(ours))
    return Score(
        name,
        clustered_mean(ours, images),
        float(theirs.mean()),
        clustered_mean(ours - theirs, images),
        margin,
    )


def _ranking(
    truth: NDArray[np.bool_], scores: NDArray[Any], weights: NDArray[Any]
) -> dict[str, NDArray[Any]]:
    """Return the AUC and the true-positive rates under each row of `weights`, shape (resamples, n)."""
    order = np.argsort(-scores, kind="stable")
    last_of_tie = np.append(np.diff(scores[order]) != 0, True)
    hits, alarms = (
        np.cumsum(weights[:, order] * side[order], axis=1)[:, last_of_tie] for side in (truth, ~truth)
    )
    tpr, fpr = (np.pad(counts / counts[:, -1:], ((0, 0), (1, 0))) for counts in (hits, alarms))
    rates = {
        name: np.where(fpr <= rate + 1e-12, tpr, tpr * 0).max(axis=1)
        for name, rate in _FALSE_POSITIVE_RATES.items()
    }
    return {"auc": np.trapezoid(tpr, fpr, axis=1), **rates}


def _figures(labels: NDArray[Any], scores: NDArray[Any], weights: NDArray[Any]) -> dict[str, NDArray[Any]]:
    classes = range(scores.shape[1])
    rankings = [_ranking(labels == c, scores[:, c], weights) for c in (classes if len(classes) > 2 else [1])]
    right = scores.argmax(axis=1) == labels
    recalls = [weights @ (right & (labels == c)) / (weights @ (labels == c)) for c in classes]
    means = {name: np.mean([ranking[name] for ranking in rankings], axis=0) for name in rankings[0]}
    return means | {"balanced_accuracy": np.mean(recalls, axis=0)}


def _percentiles(values: NDArray[Any]) -> Estimate:
    return Estimate(float(values[0]), *np.quantile(values[1:], [0.025, 0.975]).tolist())


def classification(
    labels: ArrayLike,
    scores: ArrayLike,
    images: ArrayLike,
    others: Mapping[str, ArrayLike],
    *,
    rival: str | None = None,
    seed: int = 0,
) -> list[Score]:
    """Return the AUC, the balanced accuracy, and the TPR at each FPR that the sample can resolve.

    With more than two classes, each is ranked against the rest and the figures are averaged. Intervals
    come from resampling images.

    Args:
        labels: Class numbers from 0, shape (n,). Every class occurs.
        scores: Shape (n, classes).
        others: The scores of other attackers, whose AUC is reported as `auc_NAME`.
        rival: The one of them that must be beaten, as well as chance.
    """
    truth, ours = np.asarray(labels), np.asarray(scores, float)
    image = np.unique(np.asarray(images), return_inverse=True)[1]
    count, classes = image.max() + 1, ours.shape[1]
    draws = stream(seed, "bootstrap").multinomial(count, np.full(count, 1 / count), _RESAMPLES)
    weights = np.vstack([np.ones(count), draws])[:, image]
    weights = weights[np.all([weights @ (truth == c) > 0 for c in range(classes)], axis=0)]
    rarest = min(len(set(image[truth == c])) for c in range(classes))
    negatives = min(len(set(image[truth != c])) for c in (range(classes) if classes > 2 else [1]))

    def score(name: str, values: NDArray[Any], chance: float) -> Score:
        estimate = _percentiles(values)
        # Resampling cannot see the doubt in a perfect or a tiny sample: allow for as many independent pairs.
        low, high = binomial_interval(rarest, rarest)[0], binomial_interval(0, rarest)[1]
        estimate = Estimate(
            estimate.value, min(estimate.low, low), max(estimate.high, high * (estimate.high == 0))
        )
        return Score(name, estimate, chance, _less(estimate, chance))

    figures = _figures(truth, ours, weights)
    resolved = {name: rate for name, rate in _FALSE_POSITIVE_RATES.items() if negatives * rate >= 1}
    chances = {"auc": 0.5, "balanced_accuracy": 1 / classes, **resolved}
    found = [score(name, figures[name], chance) for name, chance in chances.items()]
    for name, theirs in others.items():
        their_auc = _figures(truth, np.asarray(theirs, float), weights)["auc"]
        found.append(score(f"auc_{name}", their_auc, 0.5))
        if name == rival:
            lead = Estimate(*map(min, found[0].lead, _percentiles(figures["auc"] - their_auc)))
            found[0] = Score("auc", found[0].estimate, 0.5, lead)
    return found
