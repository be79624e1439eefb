"""From tokens back to pixels: a ridge regression from each token and its neighbours to its own patch.

It has a closed form, so retraining it against each defence is quick and cannot stall.
"""

from collections.abc import Sequence
from functools import cached_property

import torch
from scipy.optimize import linear_sum_assignment
from torch import Tensor
from torch.nn import functional

from bodhi_exp.attacks.space import Space, squared_distances
from bodhi_exp.attacks.system import Sent
from bodhi_exp.core.geometry import Grid

_COMPONENTS, _CONTEXT_COMPONENTS = 512, 64
_PENALTIES = torch.logspace(-4, 4, 17, dtype=torch.float64)


def to_patches(images: Tensor, grid: Grid, side: int) -> Tensor:
    """Return images of shape (n, 3, rows, columns) as patches of shape (n, cells, 3 x side x side)."""
    resized = functional.interpolate(
        images, (grid[0] * side, grid[1] * side), mode="bilinear", antialias=True
    )
    return functional.unfold(resized, side, stride=side).mT


def ridge(inputs: Tensor, targets: Tensor, held_out: Tensor) -> Tensor:
    """Return the weights, at the penalty that does best on the rows `held_out` when fitted without them."""

    def products(rows: Tensor) -> tuple[Tensor, Tensor]:
        return (inputs[rows].T @ inputs[rows]).double(), (inputs[rows].T @ targets[rows]).double()

    (gram, cross), (held_gram, held_cross) = products(~held_out), products(held_out)
    values, vectors = torch.linalg.eigh(gram)
    cross_turned, gram_turned, held_turned = (
        vectors.T @ cross,
        vectors.T @ held_gram @ vectors,
        vectors.T @ held_cross,
    )
    # The held-out squared error, less a constant, without ever forming the predictions.
    quadratic, linear = gram_turned * (cross_turned @ cross_turned.T), (cross_turned * held_turned).sum(dim=1)
    penalties = _PENALTIES * max(1, len(inputs))
    shrink = 1 / (values.clamp(min=0) + penalties[:, None])
    errors = ((shrink @ quadratic) * shrink).sum(dim=1) - 2 * shrink @ linear
    penalty = penalties[errors.argmin() if held_out.any() else len(penalties) // 2]
    weights: Tensor = torch.linalg.solve(
        gram + held_gram + penalty * torch.eye(len(gram)), cross + held_cross
    )
    return weights.float()


class Decoder:
    """Kept and dropped cells have a regression each, since a dropped one has only its neighbours.

    Args:
        examples: The attacker's own runs, with their cells.
        images: What they were of, from 0 to 1, shape (n, 3, side, side).
    """

    def __init__(self, examples: Sequence[Sent], images: Tensor) -> None:
        self._examples, self._grid, self._mean_image = examples, examples[0].grid, images.mean(dim=0)
        self._side = -(-images.shape[-1] // max(self._grid))
        self._space = Space.of([example.values for example in examples], _COMPONENTS)
        self._nearness = (-squared_distances(self._grid) / 2).exp().clamp(min=1e-3).fill_diagonal_(0)
        masks = torch.stack([example.mask for example in examples])
        self._usual = sum(map(self._on_grid, examples), torch.zeros(())) / (masks.sum(dim=0)[:, None] + 4)
        inputs = torch.stack([self._inputs(example) for example in examples])
        targets = to_patches(images - self._mean_image, self._grid, self._side)
        held_out = (torch.arange(len(examples)) % 5 == 1)[:, None].expand_as(masks)
        self._weights = [
            ridge(inputs[rows], targets[rows], held_out[rows]) for rows in (masks == 0, masks == 1)
        ]

    def _on_grid(self, sent: Sent) -> Tensor:
        assert sent.cells is not None
        tokens = self._space(sent.values)
        return tokens.new_zeros(len(self._nearness), tokens.shape[1]).index_copy(0, sent.cells, tokens)

    def _inputs(self, sent: Sent) -> Tensor:
        mask = sent.mask[:, None]
        own = (self._on_grid(sent) - self._usual) * mask
        context = self._nearness @ own[:, :_CONTEXT_COMPONENTS] / (self._nearness @ mask + 1e-6)
        # Attention has mixed the adjacent patches in, and each side is taken out with its own weights.
        maps = functional.pad(own[:, :_CONTEXT_COMPONENTS].T.unflatten(1, self._grid), (1, 1, 1, 1))
        sides = maps[:, :-2, 1:-1], maps[:, 2:, 1:-1], maps[:, 1:-1, :-2], maps[:, 1:-1, 2:]
        return torch.cat([own, context, *(side.flatten(1).T for side in sides), torch.ones_like(mask)], dim=1)

    @cached_property
    def _locator(self) -> Tensor:
        tokens = torch.cat([self._space(example.values) for example in self._examples])
        cells = torch.cat([example.mask.nonzero()[:, 0] for example in self._examples])
        targets = functional.one_hot(cells, len(self._nearness)).float()
        return ridge(tokens, targets, torch.arange(len(tokens)) < len(tokens) // 5)

    def _located(self, sent: Sent) -> Sent:
        """Guess cells that were not sent: tokens carry their position, and come in raster order."""
        count, total = len(sent.values), len(self._nearness)
        expected = (torch.arange(count) + 0.5) / count
        astray = ((torch.arange(total) + 0.5) / total - expected[:, None]).square()
        cells = linear_sum_assignment(astray - self._space(sent.values) @ self._locator)[1]
        return Sent(sent.values, torch.from_numpy(cells).sort().values, sent.grid)

    def __call__(self, sent: Sent) -> Tensor:
        """Return an image, shape (3, side, side)."""
        sent = self._located(sent) if sent.cells is None else sent
        dropped, kept = (self._inputs(sent) @ weights for weights in self._weights)
        patches = torch.where(sent.mask[:, None] > 0, kept, dropped)
        size = self._grid[0] * self._side, self._grid[1] * self._side
        change = functional.fold(patches.T[None], size, self._side, stride=self._side)
        change = functional.interpolate(change, self._mean_image.shape[1:], mode="bilinear", antialias=True)
        return (self._mean_image + change[0]).clamp(0, 1)
