"""Which scores count as sensitive (Eq. 2)."""

import math
from dataclasses import dataclass
from typing import Annotated, Literal

import numpy as np
from pydantic import Field
from torch import Tensor

from bodhi_exp.core.constraints import Checked, Fraction


def quantile_cutoff(scores: Tensor, tau: float) -> float:
    """Return the lowest score that is sensitive when the top 1 - tau are, keeping ties together.

    Tied scores are left out where that comes nearer the intended count, unless nothing would remain.
    The lowest score is never sensitive, so a map of zeros selects nothing.
    """
    ordered = np.sort(scores.numpy())
    wanted = max(1, round((1 - tau) * len(ordered)))
    boundary = ordered[-wanted]
    with_ties, without = (
        len(ordered) - int(np.searchsorted(ordered, boundary, side)) for side in ("left", "right")
    )
    if with_ties < len(ordered) and (not without or with_ties - wanted <= wanted - without):
        return float(boundary)
    return float(ordered[-without]) if without else math.inf


@dataclass(frozen=True, kw_only=True)
class Threshold(Checked):
    """The rule that says how high a score must be for its vector to count as sensitive.

    Args:
        scope: What `tau` is, in each layer: a quantile of each "image", a quantile of the whole "dataset",
            or an "absolute" score.
    """

    tau: Annotated[Fraction, Field(description="be a quantile between 0 and 1, such as tau=0.9")] = 0.9
    scope: Literal["image", "dataset", "absolute"] = "image"

    def cutoff(self, scores: Tensor) -> float:
        """Return the lowest sensitive score, given all the scores that a quantile is taken over."""
        return self.tau if self.scope == "absolute" else quantile_cutoff(scores, self.tau)
