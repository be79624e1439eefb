"""A server's best linear guess at features of which some carry additive noise."""

import torch
from torch import Tensor

from bodhi_exp.core.geometry import Grid, squared_distances
from bodhi_exp.core.linear import principal_axes

_DOUBT = 0.5  # a sum of weights below which neighbours, or other images, say little


def denoised(observed: Tensor, noised: Tensor, variance: float, grid: Grid) -> Tensor:
    """Return each noised vector's posterior mean, and the others as they are (a Wiener filter).

    The prior comes from the observed features alone: each cell's usual vector, the neighbours, and the spread of the
    untouched vectors. Without it, strong noise on a few vectors would hide all the others from a linear attacker.

    Args:
        observed: Shape (images, cells, dim).
        noised: Shape (images, cells).
        variance: The noise's, in each value.
    """
    if not noised.any() or not variance:
        return observed
    sure, own_noise = ~noised, 0.0
    if sure.sum() < 2:  # the prior must then come from the noised vectors themselves
        sure, own_noise = torch.ones_like(noised), variance
    mean = observed[sure].mean(dim=0)
    spread = max(float(observed[sure].var(dim=0).mean()) - own_noise, 1e-3 * own_noise)
    weights = torch.where(noised, spread / (spread + variance), 1.0)[..., None]
    usual = mean + (weights * (observed - mean)).sum(dim=0) / (weights.sum(dim=0) + _DOUBT)
    axes, _ = principal_axes((observed - usual)[sure], observed.shape[2])
    scores = (observed - usual) @ axes
    nearness = (-squared_distances(grid) / 2).exp().fill_diagonal_(0)
    around = nearness @ (weights * scores) / (nearness @ weights + _DOUBT)
    slopes = (around * scores)[sure].sum(dim=0) / around[sure].square().sum(dim=0).clamp(min=1e-30)
    prior = slopes.clamp(0, 2) * around
    left = ((scores - prior)[sure].square().mean(dim=0) - own_noise).clamp(min=0)
    estimate = usual + prior.lerp(scores, left / (left + variance)) @ axes.T
    return torch.where(noised[..., None], estimate, observed)
