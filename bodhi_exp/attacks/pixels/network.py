"""The non-linear decoder: a small convolutional network from a feature map to a picture."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional

from bodhi_exp.attacks.learning import device_of, train
from bodhi_exp.core.geometry import Grid

_WIDTH, _BLOCKS, _FINE_WIDTH = 96, 3, 24
_LAST_ZOOM, _MOST_ZOOM = 4, 8  # of the last layer, and of the one that leaves the grid
_BATCH, _CROP_PIXELS, _FEWEST_CELLS = 16, 96, 8
_RATE, _PIXEL_SCALE = 1e-2, 0.25


class _Convolution(nn.Linear):
    """A convolution whose weights are a matrix, as the Muon optimiser needs."""

    def __init__(self, inputs: int, outputs: int, side: int = 1) -> None:
        super().__init__(side * side * inputs, outputs)
        self._side = side

    def forward(self, maps: Tensor) -> Tensor:
        kernel = self.weight.unflatten(1, (self._side, self._side, -1)).permute(0, 3, 1, 2)
        return functional.conv2d(maps, kernel, self.bias, padding=self._side // 2)


class _Residual(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.first, self.second = _Convolution(width, width, 3), _Convolution(width, width)
        nn.init.zeros_(self.second.weight)

    def forward(self, maps: Tensor) -> Tensor:
        change: Tensor = self.second(self.first(maps).relu())
        return maps + change


class Network(nn.Module):
    """Maps feature maps, shape (n, rows, columns, channels), to pictures of `size`, from about 0 to 1.

    Args:
        side: The pictures' own side. A very coarse grid is decoded smaller.
    """

    def __init__(self, grid: Grid, channels: int, side: int) -> None:
        super().__init__()
        zoom = min(_MOST_ZOOM, math.ceil(side / (_LAST_ZOOM * max(grid))))
        self._patch = zoom * _LAST_ZOOM
        self.size = grid[0] * self._patch, grid[1] * self._patch
        self.layers = nn.Sequential(
            _Convolution(channels, _WIDTH),
            *(_Residual(_WIDTH) for _ in range(_BLOCKS)),
            _Convolution(_WIDTH, _FINE_WIDTH * zoom**2),
            nn.PixelShuffle(zoom),
            _Residual(_FINE_WIDTH),
            _Convolution(_FINE_WIDTH, 3 * _LAST_ZOOM**2, 3),
            nn.PixelShuffle(_LAST_ZOOM),
        )

    def forward(self, maps: Tensor) -> Tensor:
        """Return the pictures, shape (n, 3, *size), on the maps' device."""
        pictures: Tensor = self.layers(maps.to(device_of(self)).float().permute(0, 3, 1, 2))
        return 0.45 + _PIXEL_SCALE * pictures.float().to(maps.device)

    def _crops(self, maps: Sequence[Tensor], pictures: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
        """Return a batch of random parts of the examples. The edges of a picture come up as often as the rest."""
        grid = torch.tensor(maps[0].shape[:2])
        cells = grid.clamp(max=max(_FEWEST_CELLS, _CROP_PIXELS // self._patch))
        starts = (torch.rand(_BATCH, 2) * (grid + 1)).long() - cells // 2
        starts = torch.minimum(starts.clamp(min=0), grid - cells)
        inputs, targets = [], []
        for number, start in zip(torch.randint(len(maps), (_BATCH,)).tolist(), starts, strict=True):
            (top, left), (bottom, right) = start.tolist(), (start + cells).tolist()
            inputs.append(maps[number][top:bottom, left:right])
            top, left, bottom, right = (self._patch * edge for edge in (top, left, bottom, right))
            targets.append(pictures[number][:, top:bottom, left:right])
        return torch.stack(inputs), torch.stack(targets) / 255

    def learn(
        self, maps: Sequence[Tensor], pictures: Sequence[Tensor], held_out: int, steps: int, jitter: float
    ) -> bool:
        """Lower the error of the pixels and of their edges. Return whether it was still improving at the end.

        Args:
            pictures: What the maps were of, each as bytes of shape (3, *size).
            held_out: So many of the first examples are only scored.
            jitter: The deviation of the noise on the inputs, against learning them by heart.
        """
        maps, pictures = ([one.to(device_of(self)) for one in side] for side in (maps, pictures))

        def loss() -> Tensor:
            inputs, targets = self._crops(maps[held_out:], pictures[held_out:])
            if jitter:
                inputs = inputs + (torch.rand(inputs.shape).to(inputs.device) - 0.5) * (jitter * 12**0.5)
            error: Tensor = self(inputs) - targets
            return error.abs().mean() + error.diff(dim=2).abs().mean() + error.diff(dim=3).abs().mean()

        def skill() -> float:
            """The share of the error for another picture's message that the right message removes."""
            guesses, truths = self(torch.stack([*maps[:held_out]])), torch.stack([*pictures[:held_out]]) / 255
            right, wrong = ((one - truths).abs().mean() for one in (guesses, guesses.roll(1, dims=0)))
            return 1 - float(right / wrong.clamp(min=1e-6))

        matrices = [one for one in self.parameters() if one.ndim == 2]
        biases = [one for one in self.parameters() if one.ndim == 1]
        optimisers = [
            torch.optim.Muon(matrices, _RATE, weight_decay=0, momentum=0.9, adjust_lr_fn="match_rms_adamw"),
            torch.optim.Adam(biases, _RATE / 2),
        ]
        return train(
            self, loss, skill, steps=steps, optimisers=optimisers, title="Training the image decoder"
        )
