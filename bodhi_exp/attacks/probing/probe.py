"""A classifier of messages, cross-fitted. It is a kernel ridge regression, so refitting it costs one product."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional

from bodhi_exp.attacks.scenario import Partition, Scenario
from bodhi_exp.attacks.scoring.scores import Score, classification
from bodhi_exp.data.vqa.base import Question

_PENALTIES = (0.003, 0.03, 0.3, 3.0)  # beside a kernel whose diagonal is about 1
_INTERCEPT = 100.0
MOST_EXAMPLES = 2000  # its memory grows with their square, and its time with their cube
FEWEST_OF_A_CLASS = 20  # in such a sample

LabelOf = Callable[[Question], str]
# From a fold's public and victims' questions to some kernels between them all, each of shape (all, public).
Kernels = Callable[[Sequence[Question], Sequence[Question]], Iterator[Tensor]]
Fitter = Callable[[NDArray[np.int64]], NDArray[np.float64]]


class Classifier:
    """A kernel ridge classifier, whose kernel and penalty are chosen by leaving out one cluster at a time.

    A fit with about as many features as images has so unsteady an error that luck can make it the least. So each
    error counts with its standard deviation under random labels added.

    Args:
        kernels: Each of shape (public and then victims, public).
        clusters: Each public example's image or identity.
    """

    def __init__(self, kernels: Iterable[Tensor], clusters: Sequence[str]) -> None:
        numbers = torch.from_numpy(np.unique(clusters, return_inverse=True)[1])
        together, count = numbers[:, None] == numbers, len(clusters)
        self._operators = []
        for kernel in kernels:
            for penalty in _PENALTIES:
                inverse = torch.linalg.inv(kernel[:count] + _INTERCEPT + penalty * torch.eye(count))
                residuals = torch.linalg.solve(inverse * together, inverse)
                self._operators.append((residuals.float(), ((kernel[count:] + _INTERCEPT) @ inverse).float()))
        self._error_spreads = torch.stack(
            [2**0.5 * (left_out.T @ left_out).norm() for left_out, _ in self._operators]
        )

    def __call__(self, targets: Tensor) -> Tensor:
        """Fit one-hot targets, shape (labellings, public, classes), and return each victim's estimate of them."""
        weights = 1 / targets.mean(dim=1, keepdim=True).clamp(min=1e-3)  # so that a rare class counts too
        flat = targets.transpose(0, 1).flatten(1)

        def through(operator: Tensor) -> Tensor:
            return (operator @ flat).reshape(len(operator), len(targets), -1).transpose(0, 1)

        errors = torch.stack(
            [(weights * through(left_out).square()).sum(dim=(1, 2)) for left_out, _ in self._operators]
        )
        best = (errors + (targets.shape[2] - 1) ** 0.5 * self._error_spreads[:, None]).argmin(dim=0)
        estimates = torch.zeros(len(targets), len(self._operators[0][1]), targets.shape[2])
        for index in best.unique().tolist():
            estimates[best == index] = through(self._operators[index][1])[best == index]
        return estimates


@dataclass(frozen=True)
class CrossFit:
    """Labelled questions in folds, each of which is predicted from the others.

    Args:
        left_out: How many questions have a class that no other image or identity has.
    """

    scenario: Scenario
    splits: Sequence[Partition]
    label: LabelOf
    left_out: int = 0

    @classmethod
    def of(cls, scenario: Scenario, questions: Sequence[Question], label: LabelOf) -> "CrossFit | None":
        """Return the folds, or None unless there are two classes or more and every fold has them all."""
        sizes = Counter(value for value, _ in {(label(q), scenario.cluster(q)) for q in questions})
        shared = [question for question in questions if sizes[label(question)] > 1]
        splits, values = list(scenario.splits(shared, label)), set(map(label, shared))
        sides = [*(public for public, _ in splits), [victim for _, victims in splits for victim in victims]]
        usable = len(values) > 1 and all(set(map(label, side)) == values for side in sides)
        return cls(scenario, splits, label, len(questions) - len(shared)) if usable else None

    @staticmethod
    def need(questions: Sequence[Question], label: LabelOf) -> str:
        """Say what labelled questions lack, if `of` finds no folds, as the end of a sentence."""
        images = Counter(value for value, _ in {(label(q), q.content) for q in questions})
        if sum(count > 1 for count in images.values()) < 2:
            return "needs two values or more, each in two images or more: add images, labels or annotations"
        return (
            "needs values that several identities share, since no identity is both learned from and scored: "
            "leave the identities out, or give values that do not follow them"
        )

    @property
    def victims(self) -> list[Question]:
        """Every question that is scored, fold by fold."""
        return [victim for _, victims in self.splits for victim in victims]

    @property
    def classes(self) -> list[str]:
        """The distinct labels, sorted."""
        return sorted(set(map(self.label, self.victims)))

    def numbers(self, questions: Sequence[Question]) -> NDArray[np.int64]:
        """Return each question's class as an index into `classes`."""
        return np.searchsorted(self.classes, list(map(self.label, questions)))

    def fitter(self, kernels: Kernels, *, balanced: bool = True) -> Fitter:
        """Return the function from labellings of the victims, shape (labellings, n), to their class scores."""
        row_of, count, folds = {id(q): row for row, q in enumerate(self.victims)}, len(self.classes), []
        for public, victims in self.splits:
            classifier = Classifier(kernels(public, victims), list(map(self.scenario.cluster, public)))
            rows = np.array([row_of.get(id(question), -1) for question in public])
            folds.append((classifier, rows, self.numbers(public)))

        def fit(labellings: NDArray[np.int64]) -> NDArray[np.float64]:
            parts = []
            for classifier, rows, labels in folds:
                # An image that is public in every fold, as with a recording, keeps its label.
                public = np.where(rows < 0, labels, labellings[:, rows])
                targets = functional.one_hot(torch.from_numpy(public), count).float()
                scores, prior = classifier(targets), targets.mean(dim=1, keepdim=True)
                if balanced:  # and on one scale in all folds, so that they can be ranked together
                    scores = (scores - prior) / prior.clamp(min=1e-3).sqrt()
                    scores = scores / scores.square().mean(dim=(1, 2), keepdim=True).sqrt().clamp(min=1e-3)
                parts.append(scores)
            return torch.cat(parts, dim=1).double().numpy().round(4)  # so that equal messages tie

        return fit

    def scores(self, kernels: Kernels) -> list[Score]:
        """Return the figures of a classifier that chooses among these kernels."""
        fit = self.fitter(kernels)
        return self.scores_of(fit(self.numbers(self.victims)[None])[0], fit)

    def scores_of(self, scores: NDArray[np.float64], refit: Fitter | None = None) -> list[Score]:
        """Return the figures of class scores, shape (victims, classes), allowing for folds that train on each other."""
        folds = [number for number, (_, victims) in enumerate(self.splits) for _ in victims]
        labels, clusters = self.numbers(self.victims), list(map(self.scenario.cluster, self.victims))
        return classification(labels, scores, clusters, refit=refit, folds=folds, seed=self.scenario.seed)
