"""What a backbone's messages are still good for: the accuracy of a linear probe."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
from torch import Tensor

from bodhi_exp.attacks.probing.kernels import linear_kernels
from bodhi_exp.attacks.probing.labels import given_attributes, labeller
from bodhi_exp.attacks.probing.probe import FEWEST_OF_A_CLASS, MOST_EXAMPLES, CrossFit, LabelOf
from bodhi_exp.attacks.scenario import Scenario
from bodhi_exp.attacks.scoring.scores import accuracy
from bodhi_exp.core.errors import InputError, one_of, require
from bodhi_exp.core.intervals import Estimate
from bodhi_exp.data.vqa.base import Question


@dataclass(frozen=True)
class Utility:
    """A probe's accuracy, that of always naming the commonest class, and how many images were scored."""

    accuracy: Estimate
    baseline: float
    images: int


def _labelled(scenario: Scenario, target: str) -> tuple[list[Question], LabelOf]:
    label = labeller(target, scenario)
    labelled, most = list(filter(label, scenario.images)), 2 * MOST_EXAMPLES  # it has few kernels
    classes = set(map(label, scenario.sample(labelled, most, label, FEWEST_OF_A_CLASS)))
    # An accuracy depends on how common each class is, so here they do not take turns.
    return scenario.sample([image for image in labelled if label(image) in classes], most), label


def choose_target(scenario: Scenario, target: str) -> str | None:
    """Return the target that was asked for or, for "auto", the first that the data set has, if any."""
    known = ["object", *given_attributes(scenario), "concepts", "answer"]
    require(one_of("task.target", target, ["auto", *known]))
    for name in known if target == "auto" else [target]:
        if CrossFit.of(scenario, *_labelled(scenario, name)):
            return name
    if target != "auto":
        raise InputError(f"A probe for '{target}' {CrossFit.need(*_labelled(scenario, target))}.")
    return None


def probe(scenario: Scenario, target: str) -> Utility:
    """Train a linear probe on the public images' messages, and score it on the others', fold by fold."""
    folds = CrossFit.of(scenario, *_labelled(scenario, target))
    if folds is None:
        raise InputError("A linear probe needs two targets or more, each in two images or more.")

    def kernels(public: Sequence[Question], victims: Sequence[Question]) -> Iterator[Tensor]:
        return linear_kernels(scenario.overheard([*public, *victims]), len(public))

    labels, clusters = folds.numbers(folds.victims), list(map(scenario.cluster, folds.victims))
    right = folds.fitter(kernels, balanced=False)(labels[None])[0].argmax(axis=1) == labels
    return Utility(accuracy(right, clusters), float(np.bincount(labels).max() / len(labels)), len(labels))
