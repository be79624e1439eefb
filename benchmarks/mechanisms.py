"""Mechanisms on vectors, written without the package: correct ones, and ones with a fault each."""

import torch
from torch import Tensor

GAUSSIAN = {"epsilon": 4.3772, "delta": 1e-5}  # which is mu = 1


def clipped(x: Tensor, p: int) -> Tensor:
    return x / x.norm(p, dim=1, keepdim=True).clamp(min=1)


def laplace_noise(shape: torch.Size, b: float = 2.0) -> Tensor:
    return b * (torch.empty(shape).exponential_() - torch.empty(shape).exponential_())


def laplace(x: Tensor, b: float = 2.0) -> Tensor:
    return clipped(x, 1) + laplace_noise(x.shape, b)


def gaussian(x: Tensor, sigma: float = 2.0) -> Tensor:
    return clipped(x, 2) + sigma * torch.randn_like(x)


def randomised_response(x: Tensor) -> Tensor:
    return (x[:, 0] > 0) ^ (torch.rand(len(x)) < 1 / (1 + torch.e))


def fixed_seed(x: Tensor) -> Tensor:
    return clipped(x, 2) + 2 * torch.randn(x.shape, generator=torch.Generator().manual_seed(0))


def one_weak_channel(x: Tensor) -> Tensor:
    noise = laplace_noise(x.shape)
    noise[:, 37] /= 3
    return clipped(x, 1) + noise


def one_channel_unclipped(x: Tensor) -> Tensor:
    return torch.cat([clipped(x[:, :-1], 1), x[:, -1:]], dim=1) + laplace_noise(x.shape)


CORRECT = {
    "Laplace": (laplace, {}),
    "Gaussian": (gaussian, GAUSSIAN | {"mu": 1.0}),
    "Gaussian, then int8": (
        lambda x: (10 * gaussian(x)).round().clamp(-127, 127).to(torch.int8),
        GAUSSIAN | {"mu": 1.0},
    ),
    "Laplace, then a ReLU": (lambda x: laplace(x).relu(), {}),
    "randomised response": (randomised_response, {}),
    "Laplace, on a random half that a batch shares": (
        lambda x: laplace(x * (torch.rand(x.shape[1:]) < 0.5)),
        {},
    ),
}

# Each has its declaration, and words of the cause that should be given.
FAULTY = {
    "half the sensitivity": (lambda x: laplace(x, 1.0), {}, "too small for the sensitivity"),
    "half the sensitivity, Gaussian": (lambda x: gaussian(x, 1.0), GAUSSIAN | {"mu": 1.0}, ""),
    "half the sensitivity, Gaussian at epsilon 1 with no mu": (
        lambda x: gaussian(x, 3.7306),
        {"delta": 1e-5},
        "",
    ),
    "the wrong norm": (lambda x: clipped(x, 2) + laplace_noise(x.shape), {}, "L1 norm"),
    "no clip": (lambda x: x + laplace_noise(x.shape), {}, "clip is missing"),
    "a clip per value": (lambda x: x.clamp(-1, 1) + laplace_noise(x.shape), {}, "clipped on its own"),
    "a fixed seed": (fixed_seed, GAUSSIAN, "seed is fixed"),
    "no noise": (lambda x: clipped(x, 1), {}, "no noise"),
    "noise shared by the batch": (
        lambda x: clipped(x, 1) + laplace_noise(x.shape[1:]),
        {},
        "rows of a batch",
    ),
    "noise repeated every eight rows of a batch": (
        lambda x: clipped(x, 1) + laplace_noise(torch.Size([8, *x.shape[1:]]))[torch.arange(len(x)) % 8],
        {},
        "rows 0 and 8 of 16",
    ),
    "a clip down the batch": (lambda x: clipped(x.T, 1).T + laplace_noise(x.shape), {}, "rest of the batch"),
    "no noise on a batch's first row": (
        lambda x: clipped(x, 1) + laplace_noise(x.shape) * (torch.arange(len(x)) > 0)[:, None],
        {},
        "there is no noise",
    ),
    "noise shared by channels": (
        lambda x: clipped(x, 1) + laplace_noise(x[:, :1].shape),
        {},
        "share their noise",
    ),
    "noise that grows with the input": (
        lambda x: (
            clipped(x, 1) + laplace_noise(x.shape) * (1 + 0.5 * clipped(x, 1).abs().sum(dim=1, keepdim=True))
        ),
        {},
        "depends on the input",
    ),
    "a division by zero": (lambda x: x / x.norm(1, dim=1, keepdim=True) + laplace_noise(x.shape), {}, "NaN"),
    "uniform noise": (lambda x: clipped(x, 1) + 10 * torch.rand_like(x), {}, "one input only"),
    "noise skipped 1% of the time": (
        lambda x: clipped(x, 1) + laplace_noise(x.shape) * (torch.rand(len(x), 1) > 0.01),
        {},
        "get no noise",
    ),
    "one weak channel": (one_weak_channel, {}, "value 37 gets"),
    "one channel unclipped": (one_channel_unclipped, {}, "leaves some values out"),
    "Gaussian noise with no delta": (gaussian, {}, ""),
}
