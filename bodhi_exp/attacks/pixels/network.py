"""The non-linear decoder: a small convolutional network from a grid of tokens to a coarse picture."""

import math

import torch
from torch import Tensor, nn
from torch.nn import functional

from bodhi_exp.core.geometry import Grid

_HIDDEN, _CHANNELS = 256, 48
_BATCH_CELLS, _MOST_STEPS = 1024, 1500
_RATE, _WEIGHT_DECAY, _WARMUP, _TOKEN_DROPOUT = 2e-3, 0.3, 0.1, 0.1
_PIXEL_SCALE = 0.1


class Network(nn.Module):
    """Maps tokens, shape (n, cells, width), to patches, shape (n, cells, outputs). A dropped cell's row is 0."""

    def __init__(self, tokens: Tensor, outputs: int, grid: Grid) -> None:
        """`tokens` are the training examples, which give the input's scale."""
        super().__init__()
        width, squares = tokens.shape[2], tokens.square().mean(dim=2)
        self._grid, self._usual_square = grid, float(squares.sum() / (squares > 0).sum().clamp(min=1)) or 1.0
        self.deep = nn.Sequential(nn.Linear(width, _HIDDEN), nn.GELU(), nn.Linear(_HIDDEN, _CHANNELS))
        self.direct, self.overall = nn.Linear(width, _CHANNELS), nn.Linear(_CHANNELS, _CHANNELS)
        self.first, self.second = (nn.Conv2d(_CHANNELS, _CHANNELS, 3, padding=1) for _ in range(2))
        self.last = nn.Conv2d(_CHANNELS, outputs, 3, padding=1)
        for parameter in self.last.parameters():
            nn.init.zeros_(parameter)

    def forward(self, tokens: Tensor, noise: float = 0.0) -> Tensor:
        """Return the patches for some tokens. For training, `noise` adds jitter and drops whole tokens.

        The jitter's standard deviation is `noise` times the tokens' spread.
        """
        squares = tokens.square().mean(dim=2, keepdim=True)
        # A transformer has a few very long tokens. They are shortened, but their length can still be told.
        tokens = tokens * (2 / (squares + self._usual_square)).sqrt()
        if noise:
            kept = (squares > 0) & (torch.rand_like(squares) > _TOKEN_DROPOUT)
            jitter = (torch.rand_like(tokens) - 0.5) * (noise * 12**0.5)
            tokens = (tokens + jitter) * (kept / (1 - _TOKEN_DROPOUT))
        maps = (self.deep(tokens) + self.direct(tokens)).mT.unflatten(2, self._grid)
        active = functional.gelu(maps)
        maps = maps + self.first(active) + self.overall(active.mean(dim=(2, 3)))[..., None, None]
        maps = maps + self.second(functional.gelu(maps))
        patches: Tensor = self.last(maps).flatten(2).mT * _PIXEL_SCALE
        return patches

    @torch.enable_grad()
    def learn(self, tokens: Tensor, patches: Tensor, epochs: int, noise: float) -> None:
        """Lower the squared error, by AdamW with a warm-up and a cosine decay."""
        size = min(len(tokens) // 4, max(1, _BATCH_CELLS // tokens.shape[1]))
        steps = min(_MOST_STEPS, epochs * len(tokens) // size)
        optimiser = torch.optim.AdamW(self.parameters(), _RATE, weight_decay=_WEIGHT_DECAY, fused=True)
        for step in range(steps):
            done, rows = (step + 1) / steps, torch.randint(len(tokens), (size,))
            optimiser.param_groups[0]["lr"] = _RATE * min(done / _WARMUP, (1 + math.cos(math.pi * done)) / 2)
            optimiser.zero_grad()
            (self(tokens[rows], noise) - patches[rows]).square().mean().backward()
            optimiser.step()
