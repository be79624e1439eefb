"""How well scores and groups match the annotated regions."""

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from functools import lru_cache

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from bodhi_exp.core.geometry import Grid
from bodhi_exp.core.sampling import Reservoir
from bodhi_exp.core.streams import stream
from bodhi_exp.grouping.base import Group

POSITIVE_COVERAGE = 0.5
_MAX_PATCHES = 2_000_000  # per layer; beyond it, AUROC comes from a uniform sample


def auroc(scores: NDArray[np.float32], positive: NDArray[np.bool_]) -> float:
    """Return the chance that a positive outscores a negative, ties counting half; NaN without both."""
    positives, negatives = np.sort(scores[positive]), np.sort(scores[~positive])
    if not len(positives) or not len(negatives):
        return math.nan
    wins = sum(int(np.searchsorted(negatives, positives, side).sum()) for side in ("left", "right"))
    return wins / (2 * len(positives) * len(negatives))


@lru_cache(maxsize=32)
def centre_prior(grid: Grid) -> Tensor:
    """Return scores that know nothing of the image: the nearer a cell is to its centre, the higher."""
    rows, columns = ((2 * torch.arange(side) + 1 - side) / side for side in grid)
    return -(rows[:, None].square() + columns.square()).flatten()


class Localisation:
    """Gathers how well one layer's scores and groups match the annotated patches, over all images."""

    def __init__(self) -> None:
        self._patches = Reservoir(_MAX_PATCHES, stream(0, "localisation"))
        self._counts: Counter[str] = Counter()
        self._chance_hits = 0.0
        self._rivals: Sequence[str] = ()

    def add(self, group: Group, truth: Tensor, rivals: Mapping[str, Tensor] | None = None) -> None:
        """Take one image's group, its annotated patches, and other scores to compare with, by name."""
        scores, chosen, positive = group.scores.numpy(), group.sensitive.numpy(), truth.numpy()
        self._rivals, others = list(rivals or {}), [rival.numpy() for rival in (rivals or {}).values()]
        self._patches.offer(len(scores), lambda rows: [part[rows] for part in (positive, scores, *others)])
        selected, positives = np.count_nonzero(chosen), np.count_nonzero(positive)
        self._counts.update(
            selected=int(selected), positives=int(positives), hits=int(np.count_nonzero(chosen & positive))
        )
        self._chance_hits += selected * positives / len(scores)

    def figures(self) -> dict[str, float]:
        """Return the AUROC of each kind of score, and the groups' precision and recall.

        The random figures are exact expectations, for a blind choice of as many patches in each image.
        """
        selected, positives = (self._counts[name] or math.nan for name in ("selected", "positives"))
        positive, *columns = self._patches.columns()
        names = ["localization_auroc", *(f"localization_auroc_{name}" for name in self._rivals)]
        return {
            **{name: auroc(scores, positive) for name, scores in zip(names, columns, strict=True)},
            "precision": self._counts["hits"] / selected,
            "recall": self._counts["hits"] / positives,
            "random_precision": self._chance_hits / selected,
            "random_recall": self._chance_hits / positives,
        }
