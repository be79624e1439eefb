"""From tokens back to pixels: a ridge regression from each token and its neighbours to its own patch.

It has a closed form, so retraining it against each defence is quick and cannot stall. Given enough images, a
network corrects its broad shapes and colours, as far as that helps on images that neither has seen.
"""

from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property

import torch
from scipy.optimize import linear_sum_assignment
from torch import Tensor
from torch.nn import functional

from bodhi_exp.attacks.messages.received import Received
from bodhi_exp.attacks.pixels.network import Network
from bodhi_exp.core.geometry import Grid, squared_distances
from bodhi_exp.core.linear import PrincipalComponents, ridge
from bodhi_exp.core.streams import seeded_torch

_COMPONENTS, _CONTEXT_COMPONENTS = 512, 64
_LARGEST_PATCH = 32  # pixels a side; a coarser grid is decoded small, and enlarged
# The network draws at least so many pixels a side, of a cell and in all.
_NETWORK_PATCH, _NETWORK_SIDE = 4, 32
_FEWEST_FOR_NETWORK, _EPOCHS, _FURTHER_EPOCHS = 48, 15, 10


def to_patches(images: Tensor, grid: Grid, side: int) -> Tensor:
    """Return images of shape (n, 3, rows, columns) as patches of shape (n, cells, 3 x side x side)."""
    resized = functional.interpolate(
        images, (grid[0] * side, grid[1] * side), mode="bilinear", antialias=True
    )
    return functional.unfold(resized, side, stride=side).mT


def held_out(count: int) -> int:
    """Return how many of its first examples a decoder keeps apart, to make its choices on."""
    return max(count // 5, int(count > 1))


def _ridges(inputs: Tensor, targets: Tensor, masks: Tensor) -> list[Tensor]:
    """Return the weights for dropped cells, which have only their neighbours, and those for kept ones."""
    apart = (torch.arange(len(inputs)) < held_out(len(inputs)))[:, None].expand_as(masks)
    return [ridge(inputs[rows], targets[rows], apart[rows]) for rows in (masks == 0, masks == 1)]


def _predicted(weights: Sequence[Tensor], inputs: Tensor, masks: Tensor) -> Tensor:
    dropped, kept = (inputs @ one for one in weights)
    return torch.where(masks[..., None] > 0, kept, dropped)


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
    """Turns a message into a picture, having learned from public images what to add to their mean.

    Args:
        examples: The attacker's own runs, with their cells.
        images: What they were of, from 0 to 1, shape (n, 3, side, side).

    Attributes:
        network_share: The network's weight against the regression's, from 0 to 1.
    """

    def __init__(self, examples: Sequence[Received], images: Tensor) -> None:
        self._whole = any(example.cells is None for example in examples)
        self._raw, self._mean_image = examples, images.mean(dim=0)
        classes = [_class_token(one) for one in examples]
        classes = classes if all(map(len, classes)) else [torch.empty(0)] * len(classes)
        self._classes = (
            PrincipalComponents.of(torch.stack(classes), _CONTEXT_COMPONENTS) if len(classes[0]) else None
        )
        examples = [_placed(replace(one, cells=None) if self._whole else one) for one in examples]
        self._grid = examples[0].grid
        self._side = min(_LARGEST_PATCH, -(-images.shape[-1] // max(self._grid)))
        self._pca = PrincipalComponents.of(torch.cat([example.values for example in examples]), _COMPONENTS)
        self._nearness = (-squared_distances(self._grid) / 2).exp().clamp(min=1e-3).fill_diagonal_(0)
        masks = torch.stack([example.mask for example in examples])
        self._usual = sum(map(self._on_grid, examples), torch.zeros(())) / (masks.sum(dim=0)[:, None] + 4)
        inputs = torch.stack([self._inputs(*pair) for pair in zip(examples, classes, strict=True)])
        changes = images - self._mean_image
        self._weights = _ridges(inputs, to_patches(changes, self._grid, self._side), masks)
        self._coarse_side = min(self._side, max(_NETWORK_PATCH, _NETWORK_SIDE // max(self._grid)))
        self._network: Network | None = None
        self.network_share = 0.0
        if len(examples) >= _FEWEST_FOR_NETWORK:
            with seeded_torch(0, "decoder"):
                self._train_network(inputs, to_patches(changes, self._grid, self._coarse_side), masks)

    def _own(self, inputs: Tensor) -> Tensor:
        """Return the part of the regression's inputs that is each cell's own token."""
        return inputs[..., : self._usual.shape[1]]

    def _train_network(self, inputs: Tensor, targets: Tensor, masks: Tensor) -> None:
        """Fit both decoders without the held-out images, and find the mixture that does best on those."""
        count, tokens = held_out(len(inputs)), self._own(inputs)
        weights = _ridges(inputs[count:], targets[count:], masks[count:])
        linear = _predicted(weights, inputs[:count], masks[:count])
        error = targets[:count] - linear
        # The less a regression explains, the more a network would learn by heart, so the more noise it gets.
        noise = min(1.0, float(error.square().mean() / targets[:count].square().mean().clamp(min=1e-12)))
        network = Network(tokens, targets.shape[2], self._grid)
        network.learn(tokens[count:], targets[count:], _EPOCHS, noise)
        with torch.no_grad():
            step = network(tokens[:count]) - linear
        share = float((step * error).sum() / step.square().sum().clamp(min=1e-12))
        if share > 0:
            network.learn(tokens, targets, _FURTHER_EPOCHS, noise)
            self._network, self.network_share = network.requires_grad_(False), min(1.0, share)

    def _picture(self, patches: Tensor, side: int) -> Tensor:
        """Return patches of shape (cells, 3 x side x side) as one image at full size, shape (1, 3, side, side)."""
        size = self._grid[0] * side, self._grid[1] * side
        small = functional.fold(patches.T[None], size, side, stride=side)
        return functional.interpolate(small, self._mean_image.shape[1:], mode="bilinear", antialias=True)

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
        change = self._picture(_predicted(self._weights, inputs, sent.mask), self._side)
        if self._network:
            step = self._network(self._own(inputs)[None]) - to_patches(change, self._grid, self._coarse_side)
            change += self.network_share * self._picture(step[0], self._coarse_side)
        return (self._mean_image + change[0]).clamp(0, 1)
