"""One layer of an audit's features, as a server gets it."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from bodhi_exp.attacks.messages.denoising import denoised
from bodhi_exp.audit.auditor import Observation
from bodhi_exp.core.errors import require
from bodhi_exp.core.geometry import Grid


@dataclass(frozen=True)
class AuditedLayer:
    """One layer's features before and after the noise, each of shape (images, cells, dim)."""

    grid: Grid
    clean: Tensor
    observed: Tensor

    @classmethod
    def of(cls, observations: Sequence[Observation]) -> "AuditedLayer":
        """Join the same layer of several images."""
        grids = {seen.grid for seen in observations}
        require((len(grids) == 1, "task.tradeoff needs a backbone that gives every image the same grid."))
        clean = torch.stack([seen.clean.float().cpu() for seen in observations])
        observed = clean.clone()
        for features, seen in zip(observed, observations, strict=True):
            features[seen.sensitive] = seen.noised.float().cpu()
        return cls(grids.pop() or (1, 1), clean, observed)

    @property
    def noised(self) -> Tensor:
        """Which vectors got noise, shape (images, cells)."""
        return (self.clean != self.observed).any(dim=2)

    def traces(self) -> list[Tensor]:
        """Return what denoising would erase: the noisy values, and where they are. Both may leak."""
        return [self.observed, self.noised[..., None].float()] if self.noised.any() else []

    def estimates(self) -> Tensor:
        """Return a server's denoised features, given where the noise is, its size and the clip's gain."""
        clean, observed, noised = self.clean, self.observed, self.noised
        if not clean[noised].any():
            return observed
        before, after = clean[noised], observed[noised]
        slope = float((before * after).sum() / before.square().sum())
        variance = float((after - slope * before).square().mean())
        shrunk = slope > 5 * math.sqrt(variance / float(before.square().sum()))
        gain = min(slope, 1.0) if shrunk else 1.0
        rescaled = torch.where(noised[..., None], observed / gain, observed)
        return denoised(rescaled, noised, variance / gain**2, self.grid)
