"""Defences in training: a client's own loss on what it sends across a cut."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.nn.utils.rnn import pad_sequence

from bodhi_exp.core.constraints import Checked, Count, CountOrZero, NonNegative, Share
from bodhi_exp.core.geometry import Grid
from bodhi_exp.core.tensorfile import Tensors
from bodhi_exp.training.optimiser import restore_state, saved_state

SIDE = 32  # pixels; both papers work at this size
_PATCH, _HIDDEN, _INVERTER_RATE, _WINDOW = 4, 256, 1e-3, 7
_SAME = 1e-6  # rows whose squared distance is so small a share of their squares differ by rounding only


@dataclass(frozen=True)
class Exposure:
    """One micro-batch's images, and the visual positions that were sent of each.

    Args:
        images: From 0 to 1, shape (batch, 3, SIDE, SIDE).
        rows: Each of shape (n, width), with their gradient.
        cells: Where each row lies on its image's grid, each of shape (n,); negative for a class token.
    """

    images: Tensor
    rows: Sequence[Tensor]
    cells: Sequence[Tensor]
    grids: Sequence[Grid]


class Penalty(ABC):
    """One client's running instance of a regulariser, with anything that it learns."""

    @abstractmethod
    def __call__(self, exposure: Exposure, turn: int) -> tuple[Tensor, Tensor, Tensor]:
        """Return the loss, the statistic that it lowers, and that statistic with the images mismatched."""

    def state(self) -> Tensors:
        """Return what the penalty has learned, for the client's checkpoint."""
        return {}

    def restore(self, state: Tensors) -> None:  # noqa: B027
        """Take the penalty's own entries from a client's saved state."""


@dataclass(frozen=True, kw_only=True)
class Regulariser(Checked, ABC):
    """The settings of a term in a client's loss, times `weight`, that hides images from the server."""

    weight: NonNegative

    fewest_in_batch: ClassVar[int] = 1
    statistic: ClassVar[str]

    @property
    def client_rate(self) -> float:
        """The client's learning rate as a multiple of the server's."""
        return 1.0

    @property
    def pretrains(self) -> bool:
        """Whether the run starts from a client that was trained on public images."""
        return False

    @abstractmethod
    def penalty(self, width: int, device: torch.device) -> Penalty:
        """Return a new penalty for one client, whose activations have `width` channels."""


def _distances(rows: Tensor) -> Tensor:
    """Return the distances between rows of shape (n, width), in float64 on the CPU.

    The backward pass of `cdist` holds n x n x width values on CUDA, and MPS has no float64. So the wide rows meet
    only in one float32 product, once they are centred and scaled so that it neither cancels nor overflows.
    """
    centred = rows.float() - rows.float().mean(dim=0)
    centred = centred / centred.detach().abs().max().clamp(min=1e-30)
    products = (centred @ centred.T).cpu().double()
    lengths = products.diagonal()[:, None] + products.diagonal()
    squares = lengths - 2 * products
    apart = squares > _SAME * lengths  # the root has no slope at 0
    return torch.where(apart, squares, 1).sqrt() * apart


def distance_correlation(first: Tensor, second: Tensor) -> Tensor:
    """Return Szekely's distance correlation between the rows of two tables."""

    def centred(rows: Tensor) -> Tensor:
        distances = _distances(rows)
        return distances - distances.mean(dim=0) - distances.mean(dim=1, keepdim=True) + distances.mean()

    a, b = centred(first), centred(second)
    squared = (a * b).mean() / (a.square().mean() * b.square().mean()).clamp(min=1e-60).sqrt()
    return squared.clamp(min=1e-12).sqrt().float().to(second.device)


@dataclass(frozen=True)
class _Correlation(Penalty):
    weight: float

    def __call__(self, exposure: Exposure, turn: int) -> tuple[Tensor, Tensor, Tensor]:
        sent = pad_sequence(list(exposure.rows), batch_first=True).flatten(1)
        pixels = exposure.images.flatten(1)
        value = distance_correlation(pixels, sent)
        return self.weight * value, value, distance_correlation(pixels.roll(1, dims=0), sent)


@dataclass(frozen=True, kw_only=True)
class NoPeek(Regulariser):
    """NoPeek (Vepakomma et al.): lowers the distance correlation between images and their activations."""

    weight: float = 0.5

    fewest_in_batch = 3  # two points always have a correlation of 1
    statistic = "distance correlation"

    def penalty(self, width: int, device: torch.device) -> Penalty:
        return _Correlation(self.weight)


def ssim(first: Tensor, second: Tensor) -> Tensor:
    """Return the mean structural similarity of two batches of images from 0 to 1, differentiably."""

    def local(images: Tensor) -> Tensor:
        return functional.avg_pool2d(images, _WINDOW, stride=1)

    a, b, unbiased = local(first), local(second), _WINDOW**2 / (_WINDOW**2 - 1)
    shared = unbiased * (local(first * second) - a * b)
    spread = unbiased * (local(first.square() + second.square()) - a.square() - b.square())
    brightness = (2 * a * b + 0.01**2) / (a.square() + b.square() + 0.01**2)
    return (brightness * (2 * shared + 0.03**2) / (spread + 0.03**2)).mean()


class _SimulatedInversion(Penalty):
    """A small inverter, which draws each cell's patch from its row. A cell that was not sent is grey."""

    def __init__(self, settings: "ResSfl", width: int, device: torch.device) -> None:
        layers = nn.LayerNorm(width), nn.Linear(width, _HIDDEN), nn.GELU(), nn.Linear(_HIDDEN, 3 * _PATCH**2)
        self._settings, self._network = settings, nn.Sequential(*layers, nn.Sigmoid()).to(device)
        self._parameters = dict(self._network.named_parameters(prefix="inverter"))
        self._optimiser = torch.optim.Adam(self._parameters.values(), _INVERTER_RATE, fused=True)

    def _drawn(self, rows: Tensor, cells: Tensor, grid: Grid) -> Tensor:
        patches = rows.new_full((grid[0] * grid[1], 3 * _PATCH**2), 0.5)
        patches = patches.index_copy(0, cells[cells >= 0], self._network(rows[cells >= 0]))
        small = functional.fold(patches.T[None], (grid[0] * _PATCH, grid[1] * _PATCH), _PATCH, stride=_PATCH)
        return functional.interpolate(small, (SIDE, SIDE), mode="bilinear", antialias=True)

    def __call__(self, exposure: Exposure, turn: int) -> tuple[Tensor, Tensor, Tensor]:
        settings, images = self._settings, exposure.images

        def invert(rows: Iterable[Tensor]) -> Tensor:
            return torch.cat(list(map(self._drawn, rows, exposure.cells, exposure.grids)))

        if turn % settings.every == 0:
            self._optimiser.zero_grad()
            (-ssim(invert(rows.detach() for rows in exposure.rows), images)).backward()
            self._optimiser.step()
        guesses = invert(exposure.rows)
        value, mismatched = ssim(guesses, images), ssim(guesses, images.roll(1, dims=0))
        return settings.weight * (value - settings.threshold).relu(), value, mismatched

    def state(self) -> Tensors:
        return saved_state(self._parameters, self._optimiser)

    def restore(self, state: Tensors) -> None:
        restore_state(self._parameters, self._optimiser, state)


@dataclass(frozen=True, kw_only=True)
class ResSfl(Regulariser):
    """ResSFL (Li et al.): trains the client against a simulated attacker that reconstructs its images.

    It trains first on public images, and then in the run.

    Args:
        threshold: The inverter's SSIM is penalised only above this.
        every: The inverter learns from one micro-batch in so many.
        rate: The client's learning rate as a multiple of the server's.
        pretraining_steps, pretraining_weight: The steps and the `weight` on public images, where the client
            learns at the full rate and `every` is 1.
    """

    weight: float = 0.3
    threshold: Share = 0.5
    every: Count = 5
    rate: Share = 0.1
    pretraining_steps: CountOrZero = 50
    pretraining_weight: NonNegative = 0.6

    fewest_in_batch = 2  # for the mismatched images
    statistic = "simulated inverter's SSIM"

    @property
    def client_rate(self) -> float:
        return self.rate

    @property
    def pretrains(self) -> bool:
        return self.pretraining_steps > 0

    def penalty(self, width: int, device: torch.device) -> Penalty:
        return _SimulatedInversion(self, width, device)
