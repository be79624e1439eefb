"""From tokens back to pixels: a ridge regression from each token and its neighbours to its own patch.

It has a closed form, so retraining it against each defence is quick and cannot stall.
"""

from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property

import torch
from scipy.optimize import linear_sum_assignment
from torch import Tensor
from torch.nn import functional

from bodhi_exp.attacks.received import Received
from bodhi_exp.core.geometry import Grid, squared_distances
from bodhi_exp.core.linear import Pca, ridge

_COMPONENTS, _CONTEXT_COMPONENTS = 512, 64
_LARGEST_PATCH = 32  # pixels a side; a coarser grid is decoded small, and enlarged


def to_patches(images: Tensor, grid: Grid, side: int) -> Tensor:
    """Return images of shape (n, 3, rows, columns) as patches of shape (n, cells, 3 x side x side)."""
    resized = functional.interpolate(
        images, (grid[0] * side, grid[1] * side), mode="bilinear", antialias=True
    )
    return functional.unfold(resized, side, stride=side).mT


def _placed(one: Received) -> Received:
    """Return the rows that have a cell. With none known, the mean row stands for the whole image."""
    if one.cells is None:
        return Received(one.values.mean(dim=0, keepdim=True), torch.zeros(1, dtype=torch.long), (1, 1))
    return one.rows(one.cells >= 0)


def _class_token(one: Received) -> Tensor:
    """Return the mean of the rows that stand for the whole image, or nothing."""
    rows = one.values[:0] if one.cells is None else one.values[one.cells < 0]
    return rows.mean(dim=0) if len(rows) else torch.empty(0)


class Decoder:
    """Kept and dropped cells have a regression each, since a dropped one has only its neighbours.

    Args:
        examples: The attacker's own runs, with their cells.
        images: What they were of, from 0 to 1, shape (n, 3, side, side).
    """

    def __init__(self, examples: Sequence[Received], images: Tensor) -> None:
        self._whole = any(example.cells is None for example in examples)
        self._raw, self._mean_image = examples, images.mean(dim=0)
        classes = [_class_token(one) for one in examples]
        classes = classes if all(map(len, classes)) else [torch.empty(0)] * len(classes)
        self._classes = Pca.of(torch.stack(classes), _CONTEXT_COMPONENTS) if len(classes[0]) else None
        examples = [_placed(replace(one, cells=None) if self._whole else one) for one in examples]
        self._grid = examples[0].grid
        self._side = min(_LARGEST_PATCH, -(-images.shape[-1] // max(self._grid)))
        self._pca = Pca.of(torch.cat([example.values for example in examples]), _COMPONENTS)
        self._nearness = (-squared_distances(self._grid) / 2).exp().clamp(min=1e-3).fill_diagonal_(0)
        masks = torch.stack([example.mask for example in examples])
        self._usual = sum(map(self._on_grid, examples), torch.zeros(())) / (masks.sum(dim=0)[:, None] + 4)
        inputs = torch.stack([self._inputs(*pair) for pair in zip(examples, classes, strict=True)])
        targets = to_patches(images - self._mean_image, self._grid, self._side)
        held_out = (torch.arange(len(examples)) % 5 == 1)[:, None].expand_as(masks)
        self._weights = [
            ridge(inputs[rows], targets[rows], held_out[rows]) for rows in (masks == 0, masks == 1)
        ]

    def _on_grid(self, sent: Received) -> Tensor:
        assert sent.cells is not None
        tokens = self._pca(sent.values)
        return tokens.new_zeros(len(self._nearness), tokens.shape[1]).index_copy(0, sent.cells, tokens)

    def _inputs(self, sent: Received, class_token: Tensor) -> Tensor:
        mask = sent.mask[:, None]
        own = (self._on_grid(sent) - self._usual) * mask
        context = self._nearness @ own[:, :_CONTEXT_COMPONENTS] / (self._nearness @ mask + 1e-6)
        # Attention has mixed the adjacent patches in, and each side is taken out with its own weights.
        maps = functional.pad(own[:, :_CONTEXT_COMPONENTS].T.unflatten(1, self._grid), (1, 1, 1, 1))
        sides = maps[:, :-2, 1:-1], maps[:, 2:, 1:-1], maps[:, 1:-1, :-2], maps[:, 1:-1, 2:]
        parts = [own, context, *(side.flatten(1).T for side in sides), torch.ones_like(mask)]
        if self._classes:
            known = class_token if len(class_token) else self._classes.mean
            parts.append(self._classes(known).expand(len(mask), -1))
        return torch.cat(parts, dim=1)

    @cached_property
    def _locator(self) -> tuple[Tensor, Tensor | None]:
        """Return weights from a row's values to its cell, and unless rows come in order, each row's usual cells."""
        total, orders = len(self._nearness), [one.cells for one in self._raw if one.cells is not None]
        tokens, cells = torch.cat([self._pca(one.values) for one in self._raw]), torch.cat(orders)
        targets = functional.one_hot(cells.clamp(min=-1) + 1, total + 1)[:, 1:].float()
        weights = ridge(tokens, targets, torch.arange(len(tokens)) < len(tokens) // 5)
        if all((order.diff() > 0).all() for order in orders):
            return weights, None
        places = torch.cat([torch.arange(len(order)) for order in orders])
        counts = torch.zeros(int(places.max()) + 1, total).index_add(0, places, targets)
        return weights, (counts / len(orders)).square()  # so that only a habit counts, and no coincidence

    def _located(self, sent: Received) -> Received:
        """Guess the cells that were not sent or not true: tokens may carry their position, or keep an order."""
        count, total, (weights, usual) = len(sent.values), len(self._nearness), self._locator
        cost = -self._pca(sent.values) @ weights
        if usual is None:
            cost += (
                (torch.arange(total) + 0.5) / total - (torch.arange(count)[:, None] + 0.5) / count
            ).square()
        else:
            cost[: len(usual)] -= usual[:count]
        rows, cells = map(torch.from_numpy, linear_sum_assignment(cost))
        return Received(sent.values[rows], cells.sort().values if usual is None else cells, self._grid)

    def __call__(self, sent: Received) -> Tensor:
        """Return an image, shape (3, side, side)."""
        if self._whole or sent.cells is None:
            sent = replace(sent, cells=None) if self._whole else self._located(sent)
        inputs, sent = self._inputs(_placed(sent), _class_token(sent)), _placed(sent)
        dropped, kept = (inputs @ weights for weights in self._weights)
        patches = torch.where(sent.mask[:, None] > 0, kept, dropped)
        size = self._grid[0] * self._side, self._grid[1] * self._side
        change = functional.fold(patches.T[None], size, self._side, stride=self._side)
        change = functional.interpolate(change, self._mean_image.shape[1:], mode="bilinear", antialias=True)
        return (self._mean_image + change[0]).clamp(0, 1)
