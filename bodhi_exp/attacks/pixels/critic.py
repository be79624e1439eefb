"""Telling two sets of tokens apart, differentiably."""

import torch
from torch import Tensor, nn

_HIDDEN = 128
_PENALTY = 10.0
_BANDWIDTHS = (0.25, 0.5, 1.0, 2.0, 4.0)


class Critic:
    """A Wasserstein critic with a gradient penalty. It scores tokens like the `real` ones higher."""

    def __init__(self, width: int, device: torch.device) -> None:
        layers = nn.Linear(width, _HIDDEN), nn.LeakyReLU(0.2), nn.Linear(_HIDDEN, _HIDDEN), nn.LeakyReLU(0.2)
        self._network = nn.Sequential(*layers, nn.Linear(_HIDDEN, 1)).to(device)
        self._optimiser = torch.optim.Adam(self._network.parameters(), 1e-3, betas=(0.5, 0.9))

    def __call__(self, tokens: Tensor) -> Tensor:
        score: Tensor = self._network(tokens).mean()
        return score

    def learn(self, real: Tensor, fake: Tensor, steps: int) -> None:
        """Train for some steps to score `real` above `fake`, both of shape (tokens, width)."""
        real, fake = real.detach(), fake.detach()
        for _ in range(steps):
            partners = real[torch.randint(len(real), (len(fake),))]
            between = fake.lerp(partners, torch.rand(len(fake), 1).to(fake)).requires_grad_()
            (slope,) = torch.autograd.grad(self._network(between).sum(), between, create_graph=True)
            self._optimiser.zero_grad()
            (self(fake) - self(real) + _PENALTY * (slope.norm(dim=1) - 1).relu().square().mean()).backward()
            self._optimiser.step()


def multi_kernel_mmd(first: Tensor, second: Tensor) -> Tensor:
    """Return the squared maximum mean discrepancy of two sets of rows, under a mean of Gaussian kernels."""
    both = torch.cat([first, second])
    norms = both.square().sum(dim=1)
    squared = (norms[:, None] + norms - 2 * both @ both.T).clamp(min=0)
    squared = squared / (squared.detach().mean() + 1e-12)
    kernel = torch.stack([(-squared / width).exp() for width in _BANDWIDTHS]).mean(dim=0)
    signs = torch.cat([first.new_ones(len(first)) / len(first), -second.new_ones(len(second)) / len(second)])
    return signs @ kernel @ signs
