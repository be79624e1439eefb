"""The training loop of the attackers' networks."""

from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager
from functools import cache

import torch
from llvmlite.binding import get_host_cpu_features
from torch import Tensor, nn

from bodhi_exp.core.progress import track

_WARM_UP = 20
_CLEAR_GAIN = 0.02  # in a held-out score from 0 to 1


@cache
def _has_bfloat16() -> bool:
    return bool(get_host_cpu_features().get("avx512bf16"))


def fast_precision(device: torch.device) -> AbstractContextManager[None]:
    """Compute in bfloat16 on a CPU that has instructions for it. An attacker needs no more precision."""
    return torch.autocast("cpu", torch.bfloat16, enabled=_has_bfloat16() and device.type == "cpu")


def device_of(network: nn.Module) -> torch.device:
    """Return where a network's weights are."""
    return next(network.parameters()).device


def descend(
    optimisers: Iterable[torch.optim.Optimizer], steps: Iterable[int], count: int, warm_up: int = _WARM_UP
) -> Iterable[int]:
    """Yield each of `count` steps, and then apply its gradients, at rates that rise briefly and fall to 0."""
    rates = [(one, [group["lr"] for group in one.param_groups]) for one in optimisers]
    for step in steps:
        yield step
        for optimiser, first in rates:
            for group, rate in zip(optimiser.param_groups, first, strict=True):
                group["lr"] = rate * min((step + 1) / warm_up, 1 - step / count)
            optimiser.step()
            optimiser.zero_grad()


@torch.enable_grad()
def train(
    network: nn.Module,
    loss: Callable[[], Tensor],
    held_out_score: Callable[[], float],
    *,
    steps: int,
    optimisers: Iterable[torch.optim.Optimizer],
    title: str,
) -> bool:
    """Train a network and freeze it. Return whether it was still improving when it stopped.

    Args:
        loss: On a new random batch.
        held_out_score: From 0 to 1, and the same for any network if there is nothing to learn.
    """

    @torch.no_grad()
    def score() -> float:
        network.eval()
        value = held_out_score()
        network.train()
        return value

    earlier = 0.0
    for step in descend(optimisers, track(range(steps), title, steps), steps):
        if step == steps * 3 // 4:
            earlier = score()
        with fast_precision(device_of(network)):
            value = loss()
        value.backward()
    improving = score() > earlier + _CLEAR_GAIN
    network.eval().requires_grad_(False)
    return improving
