"""The usual ways to draw independent, continuous noise, so that a defence's draws can be repeated."""

import random
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from bodhi_exp.core.streams import seeded_globally
from bodhi_exp.mechanisms.base import Site
from bodhi_exp.mechanisms.families import FAMILIES


@dataclass(frozen=True)
class Sampler:
    """One way to draw noise.

    Args:
        draw: From a site and a count to so many values, once the global generators are seeded for that site.
        is_uniform: Whether its law has edges. A value beyond them rules a candidate image out.
    """

    draw: Callable[[Site, int], Any]
    is_uniform: bool = False

    def __call__(self, site: Site, count: int) -> Tensor:
        with seeded_globally(site.stream()):
            return torch.as_tensor(self.draw(site, count)).cpu()


def _laplace_from(uniform: Tensor) -> Tensor:
    centred = uniform - 0.5
    return centred.sign() * torch.log1p(-2 * centred.abs())


# Each takes zeros of the right size, type and device.
_GAUSSIAN: tuple[Callable[[Tensor], Tensor], ...] = (
    torch.randn_like,
    lambda x: x.new_empty(len(x), 2)[:, 0].normal_(),  # torch draws differently for a permuted tensor
)
_LAPLACE: tuple[Callable[[Tensor], Tensor], ...] = (
    lambda x: torch.distributions.Laplace(x, 1.0).sample(),
    lambda x: _laplace_from(torch.rand_like(x)),
    lambda x: torch.rand_like(x).log() - torch.rand_like(x).log(),
    lambda x: x.clone().exponential_() - x.clone().exponential_(),
    lambda x: x.clone().exponential_() * torch.randn_like(x).sign(),
    lambda x: x.clone().exponential_() * (2 * torch.randint_like(x, 2) - 1),
    lambda x: torch.randn_like(x).sign() * x.clone().exponential_(),
)
_BEYOND_TORCH = (
    Sampler(lambda _, count: np.random.standard_normal(count)),
    Sampler(lambda _, count: np.random.laplace(size=count)),
    Sampler(lambda _, count: np.random.random(count), is_uniform=True),
    Sampler(lambda site, count: site.stream().standard_normal(count)),
    Sampler(lambda site, count: site.stream().laplace(size=count)),
    Sampler(lambda site, count: site.stream().random(count), is_uniform=True),
    Sampler(lambda site, count: FAMILIES["gaussian"].draw((count,), site.stream())),
    Sampler(lambda site, count: FAMILIES["laplace"].draw((count,), site.stream())),
    Sampler(lambda _, count: np.array([random.gauss(0, 1) for _ in range(count)])),
)


def _in_torch(draw: Callable[[Tensor], Tensor], dtype: torch.dtype, device: torch.device) -> Sampler:
    def drawn(site: Site, count: int) -> Tensor:
        return draw(torch.zeros(count, dtype=dtype, device=device))

    return Sampler(drawn, is_uniform=draw is torch.rand_like)


def samplers(device: torch.device) -> Iterator[Sampler]:
    """Yield the samplers that a defence on this device may use, the likeliest first."""
    for place in dict.fromkeys([device, torch.device("cpu")]):
        has_float64 = place.type in ("cpu", "cuda")
        for dtype in (torch.float32, torch.float64) if has_float64 else (torch.float32,):
            yield from (_in_torch(draw, dtype, place) for draw in _GAUSSIAN + _LAPLACE)
            yield _in_torch(torch.rand_like, dtype, place)
        # In half precision, uniform draws and those that are made from them lie on a coarse lattice.
        for dtype in (torch.bfloat16, torch.float16):
            yield from (_in_torch(draw, dtype, place) for draw in _GAUSSIAN)
    yield from _BEYOND_TORCH
