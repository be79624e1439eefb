"""How well scores and groups match the annotated regions."""

import math
from collections import Counter

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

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


class Localisation:
    """One layer's patches, pooled over images."""

    def __init__(self) -> None:
        self._patches = Reservoir(_MAX_PATCHES, stream(0, "localisation"))
        self._counts: Counter[str] = Counter()
        self._chance_hits = 0.0

    def add(self, group: Group, truth: Tensor) -> None:
        scores, chosen, positive = group.scores.numpy(), group.sensitive.numpy(), truth.numpy()
        self._patches.offer(len(scores), lambda rows: (scores[rows], positive[rows]))
        selected, positives = np.count_nonzero(chosen), np.count_nonzero(positive)
        self._counts.update(
            selected=int(selected), positives=int(positives), hits=int(np.count_nonzero(chosen & positive))
        )
        self._chance_hits += selected * positives / len(scores)

    def figures(self) -> dict[str, float]:
        """The random figures are exact expectations, for a blind choice of as many patches in each image."""
        selected, positives = (self._counts[name] or math.nan for name in ("selected", "positives"))
        return {
            "localization_auroc": auroc(*self._patches.columns()),
            "precision": self._counts["hits"] / selected,
            "recall": self._counts["hits"] / positives,
            "random_precision": self._chance_hits / selected,
            "random_recall": self._chance_hits / positives,
        }
