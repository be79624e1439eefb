"""Attribute inference: classify a fact about the image from what is sent."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from torch import Tensor

from bodhi_exp.attacks.goals.label import Labelling
from bodhi_exp.attacks.probing.kernels import from_messages
from bodhi_exp.attacks.probing.probe import CrossFit
from bodhi_exp.attacks.scoring.scores import Score
from bodhi_exp.data.vqa.base import Question


@dataclass(frozen=True, kw_only=True)
class Attribute(Labelling):
    """Trains a kernel classifier on public images whose attribute the attacker knows.

    It is refitted under shuffled labels at next to no cost, which gives tighter intervals than a `LabelAttack` has.
    """

    title = "Attribute inference"
    threat = f"{Labelling.threat} It trains a classifier on those."

    def _scores(self, folds: CrossFit) -> list[Score]:
        def kernels(public: Sequence[Question], victims: Sequence[Question]) -> Iterator[Tensor]:
            view = self._view(folds, public, victims)
            return from_messages(view.examples + view.intercepted, len(view.examples), view.restorer())

        return folds.scores(kernels)
