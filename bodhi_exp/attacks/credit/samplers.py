"""The usual ways to draw independent, continuous noise, so that a defence's draws can be repeated."""

import random
from collections.abc import Callable, Iterator
from functools import partial

import numpy as np
import torch
from torch import Tensor

from bodhi_exp.core.streams import seeded_globally
from bodhi_exp.mechanisms.base import Site
from bodhi_exp.mechanisms.families import FAMILIES

# From a site and a count to so many values, as a defence at that site would draw them.
Sampler = Callable[[Site, int], Tensor]


def _laplace_from(uniform: Tensor) -> Tensor:
    centred = uniform - 0.5
    return centred.sign() * torch.log1p(-2 * centred.abs())


_IN_TORCH: tuple[Callable[[Tensor], Tensor], ...] = (
    torch.randn_like,
    lambda x: torch.distributions.Laplace(x, 1.0).sample(),
    torch.rand_like,
    lambda x: x.new_empty(len(x), 2)[:, 0].normal_(),  # torch draws differently for a permuted tensor
    lambda x: _laplace_from(torch.rand_like(x)),
    lambda x: torch.rand_like(x).log() - torch.rand_like(x).log(),
    lambda x: x.clone().exponential_() - x.clone().exponential_(),
    lambda x: x.clone().exponential_() * torch.randn_like(x).sign(),
    lambda x: torch.randn_like(x).sign() * x.clone().exponential_(),
)
_ELSEWHERE: tuple[Callable[[Site, int], object], ...] = (
    lambda _, count: np.random.standard_normal(count),
    lambda _, count: np.random.laplace(size=count),
    lambda _, count: np.random.random(count),
    lambda site, count: site.stream().standard_normal(count),
    lambda site, count: site.stream().laplace(size=count),
    lambda site, count: site.stream().random(count),
    lambda site, count: FAMILIES["gaussian"].draw((count,), site.stream()),
    lambda site, count: FAMILIES["laplace"].draw((count,), site.stream()),
    lambda _, count: np.array([random.gauss(0, 1) for _ in range(count)]),
)


def _in_torch(
    draw: Callable[[Tensor], Tensor], dtype: torch.dtype, device: torch.device, site: Site, count: int
) -> Tensor:
    with seeded_globally(site.stream()):
        return draw(torch.zeros(count, dtype=dtype, device=device)).cpu()


def _elsewhere(draw: Callable[[Site, int], object], site: Site, count: int) -> Tensor:
    with seeded_globally(site.stream()):
        return torch.as_tensor(draw(site, count))


def samplers(device: torch.device) -> Iterator[Sampler]:
    """Yield the samplers that a defence on this device may use, the likeliest first."""
    for dtype in (torch.float32, torch.bfloat16, torch.float16, torch.float64):
        for place in dict.fromkeys([device, torch.device("cpu")]):
            if dtype != torch.float64 or place.type in ("cpu", "cuda"):
                yield from (partial(_in_torch, draw, dtype, place) for draw in _IN_TORCH)
    yield from (partial(_elsewhere, draw) for draw in _ELSEWHERE)
