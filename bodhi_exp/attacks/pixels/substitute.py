"""FORA's substitute client, which is trained only to give tokens that are distributed like the observed ones."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import cycle

import torch
from torch import Tensor, nn

from bodhi_exp.attacks.messages.received import Received
from bodhi_exp.attacks.pixels.critic import Critic, multi_kernel_mmd
from bodhi_exp.attacks.pixels.decoder import to_patches
from bodhi_exp.core.linear import moments, principal_axes

_TOKENS, _HIDDEN, _RATE, _CRITIC_WEIGHT = 256, 128, 3e-4, 0.01
_PATCH_SIDE = 8


def _oriented_axes(centred: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """Return principal axes that point toward the longer tail, and the spread along each."""
    axes, variances = principal_axes(centred, count)
    return axes * torch.where((centred @ axes).pow(3).sum(dim=0) < 0, -1, 1), variances.sqrt()


def from_pixels(images: Tensor, sent: Sequence[Received]) -> list[Received]:
    """Return public images' tokens under a substitute that knows nothing of the client's weights.

    It starts as the linear map that turns the patches' principal axes into those of the observed tokens, in order.
    Each image keeps the cells of one observed message.
    """
    grid, observed = sent[0].grid, torch.cat([one.values for one in sent]).float()
    patches = to_patches(images, grid, _PATCH_SIDE)
    patches = patches - patches.mean(dim=(0, 1))
    rows, mean = patches.flatten(0, 1), observed.mean(dim=0)
    count = min(*rows.shape, *observed.shape)
    (ours, our_spread), (theirs, spread) = (_oriented_axes(x, count) for x in (rows, observed - mean))
    tokens = patches @ (ours * spread / our_spread.clamp(min=1e-3)) @ theirs.T + mean
    kept = [torch.arange(len(one.mask)) if one.cells is None else one.mask.nonzero()[:, 0] for one in sent]
    return [Received(values[cells], cells, grid) for values, cells in zip(tokens, cycle(kept))]


def align(
    messages: Sequence[Received], sent: Sequence[Received], steps: int
) -> Callable[[Received], Received]:
    """Return a map, trained for `steps`, that gives the attacker's `messages` the distribution of those `sent`."""
    own, observed = (torch.cat([one.values for one in side]).float() for side in (messages, sent))
    (own_mean, own_spread), (mean, spread), width = moments(own), moments(observed), own.shape[1]
    source, target = (own - own_mean) / own_spread, (observed - mean) / spread
    first, last = nn.Linear(width, _HIDDEN), nn.Linear(_HIDDEN, width)
    change = nn.Sequential(first, nn.GELU(), last)
    nn.init.zeros_(last.weight)
    nn.init.zeros_(last.bias)
    critic, optimiser = Critic(width, own.device), torch.optim.Adam(change.parameters(), _RATE)
    for _ in range(steps):
        fake, real = (tokens[torch.randint(len(tokens), (_TOKENS,))] for tokens in (source, target))
        fake = fake + change(fake)
        critic.learn(real, fake, 1)
        optimiser.zero_grad()
        (multi_kernel_mmd(fake, real) - _CRITIC_WEIGHT * critic(fake)).backward()
        optimiser.step()

    @torch.no_grad()
    def substitute(message: Received) -> Received:
        standard = (message.values.float() - own_mean) / own_spread
        return replace(message, values=(standard + change(standard)) * spread + mean)

    return substitute
