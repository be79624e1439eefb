"""Were the values clamped after the noise, as a ReLU does? That sets off the other checks, so it explains them."""

from dataclasses import dataclass

import numpy as np
import torch

from bodhi_exp.audit.checks.rounding import spacing
from bodhi_exp.mechanisms.families import Floats

_FEWEST_MOVED, _SMALLEST_SHARE = 5, 0.002


@dataclass
class Extreme:
    """The values at a layer's lowest observed level or, with a `sign` of -1, at its highest.

    Args:
        held: How many lie there.
        moved: How many of those were elsewhere before the noise.
        beside: How many lie at the next level.
    """

    sign: int
    level: float = np.inf
    held: int = 0
    moved: int = 0
    beside: int = 0

    def add(self, base: Floats, observed: Floats, step: float, precision: torch.dtype) -> None:
        """Count more values. `step` is that of their grid, or 0, and `precision` is their format."""
        level = float(observed.min() if self.sign > 0 else -observed.max())
        if level < self.level:
            self.level, self.held, self.moved, self.beside = level, 0, 0, 0
        if level != self.level:
            return
        there = observed == self.sign * level
        held = np.count_nonzero(there)
        if held > 1:
            step = max(step, float(spacing(np.array([level]), precision)[0]))
            self.held += int(held)
            self.moved += int(np.count_nonzero(np.abs(base[there] - self.sign * level) > step))
            self.beside += int(np.count_nonzero(self.sign * observed <= level + 1.5 * step) - held)

    def is_clamp(self, values: float) -> bool:
        """Tell whether too many of a layer's `values` pile up at this level for it to be chance."""
        return self.moved >= _FEWEST_MOVED and self.held > max(3 * self.beside, _SMALLEST_SHARE * values)

    def finding(self, values: float, where: str) -> str:
        """Return the sentence that reports the clamp, given the layer's number of values."""
        side = "below" if self.sign > 0 else "above"
        example = "a ReLU" if self.sign > 0 and not self.level else "saturation"
        return (
            f"Clamping: no value {where} is {side} {self.sign * self.level + 0.0:.4g}, and {self.held / values:.1%} "
            f"are exactly that, as after {example}. The residual is then not the noise: audit the values before that "
            "step, or test the whole pipeline with audit_mechanism."
        )
