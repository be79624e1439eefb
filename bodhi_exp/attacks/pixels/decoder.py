"""From tokens back to pixels, by a mixture of two decoders that is chosen on held-out images.

One is a ridge regression from each token and its neighbours to its own patch. It has a closed form, so it cannot
stall. The other is a network, which draws far sharper pictures if it has enough examples.
"""

import math
from collections.abc import Iterable, Sequence
from itertools import chain, islice

import torch
from torch import Tensor
from torch.nn import functional

from bodhi_exp.attacks.messages.maps import FeatureMaps
from bodhi_exp.attacks.messages.received import Received
from bodhi_exp.attacks.pixels.network import Network
from bodhi_exp.core.arrays import stacked
from bodhi_exp.core.geometry import Grid, resized, squared_distances
from bodhi_exp.core.linear import ridge
from bodhi_exp.core.streams import seeded_torch

_CONTEXT_COMPONENTS = 64
_LARGEST_PATCH = 32  # pixels a side; a coarser grid is decoded small, and enlarged
_MOST_RIDGE_CELLS, _MOST_RIDGE_VALUES, _MOST_HELD_OUT = 100_000, 70_000_000, 32
_MOST_AVERAGED, _MOST_PICTURE_BYTES = 256, 500_000_000
_FEWEST_FOR_NETWORK, _MOST_EPOCHS = 8, 8
_ENOUGH_EXAMPLES = 300  # with fewer, the network's inputs get jitter

TrainingPair = tuple[Received, Tensor]  # a message, and its picture from 0 to 1
Pictures = Tensor | Sequence[Tensor]


def to_patches(images: Tensor, grid: Grid, side: int) -> Tensor:
    """Return images of shape (n, 3, rows, columns) as patches of shape (n, cells, 3 x side x side)."""
    return functional.unfold(resized(images, (grid[0] * side, grid[1] * side)), side, stride=side).mT


def held_out(count: int) -> int:
    """Return how many of its first examples a decoder keeps apart, to make its choices on."""
    return min(_MOST_HELD_OUT, max(count // 5, int(count > 1)))


def _chosen(values: Tensor, rows: Tensor) -> Tensor:
    """Return `values[rows]` for a mask of two axes, and no copy if that is all of them."""
    return values.flatten(0, 1) if rows.all() else values[rows]


class LinearDecoder:
    """The linear decoder, which learns what to add to the mean image. Its arguments are as `Decoder`'s."""

    def __init__(self, maps: FeatureMaps, examples: Sequence[Received], images: Pictures) -> None:
        self._maps = maps
        self.mean_image = stacked(images, min(len(images), _MOST_AVERAGED)).mean(dim=0)
        self._side = min(_LARGEST_PATCH, math.ceil(images[0].shape[-1] / max(maps.grid)))
        self._nearness = (-squared_distances(maps.grid) / 2).exp().clamp(min=1e-3).fill_diagonal_(0)
        cells, width = self._inputs(examples[0])[0].shape
        most = min(_MOST_RIDGE_CELLS, _MOST_RIDGE_VALUES // (width + 3 * self._side**2))
        count = min(len(examples), max(8, most // cells))
        inputs, kept = self._all_inputs(examples[:count])
        changes = ((image - self.mean_image)[None] for image in images)
        targets = stacked((to_patches(change, maps.grid, self._side)[0] for change in changes), count)
        apart = (torch.arange(len(inputs)) < held_out(len(inputs)))[:, None].expand_as(kept)
        # A dropped cell has only its neighbours, and so weights of its own.
        self._weights = [
            ridge(*(_chosen(one, rows) for one in (inputs, targets, apart))) for rows in (~kept, kept)
        ]

    def _all_inputs(self, messages: Sequence[Received]) -> tuple[Tensor, Tensor]:
        """Return each message's `_inputs`, stacked as they come, since two copies would be the attack's peak."""
        inputs, kept = (one.new_empty(len(messages), *one.shape) for one in self._inputs(messages[0]))
        for number, message in enumerate(messages):
            inputs[number], kept[number] = self._inputs(message)
        return inputs, kept

    def _inputs(self, message: Received) -> tuple[Tensor, Tensor]:
        """Return each cell's inputs, shape (cells, inputs), and whether it was sent, shape (cells,)."""
        tokens, mask, whole = self._maps.parts(message)
        leading = tokens[:, :_CONTEXT_COMPONENTS]
        context = self._nearness @ leading / (self._nearness @ mask + 1e-6)
        # Attention has mixed the adjacent patches in, and each side is taken out with its own weights.
        maps = functional.pad(leading.T.unflatten(1, self._maps.grid), (1, 1, 1, 1))
        sides = maps[:, :-2, 1:-1], maps[:, 2:, 1:-1], maps[:, 1:-1, :-2], maps[:, 1:-1, 2:]
        parts = [tokens, context, *(side.flatten(1).T for side in sides), torch.ones_like(mask)]
        return torch.cat([*parts, whole.expand(len(mask), -1)], dim=1), mask[:, 0] > 0

    def __call__(self, message: Received) -> Tensor:
        """Return an image, shape (3, side, side), whose values may overshoot."""
        inputs, kept = self._inputs(message)
        patches = torch.where(kept[:, None], inputs @ self._weights[1], inputs @ self._weights[0])
        size = self._maps.grid[0] * self._side, self._maps.grid[1] * self._side
        change = functional.fold(patches.T[None], size, self._side, stride=self._side)
        return self.mean_image + resized(change, self.mean_image.shape[1:])[0]


class Decoder:
    """Turns a message into a picture.

    Args:
        examples: The attacker's own runs, with their cells.
        images: What they were of, from 0 to 1, each of shape (3, side, side).
        steps: Of training the network, at most.
        device: Where the network runs.
        generated: Further examples for the network. None is made from the first `held_out(n)` images.

    Attributes:
        network_share: The network's weight against the regression's, from 0 to 1.
        improving: Whether the network was still improving when it stopped.
    """

    def __init__(
        self,
        examples: Sequence[Received],
        images: Pictures,
        steps: int,
        device: torch.device,
        generated: Iterable[TrainingPair] = (),
    ) -> None:
        generated, self._device = iter(generated), device
        first = list(islice(generated, _ENOUGH_EXAMPLES // 4))
        self.maps = FeatureMaps(chain(examples, (message for message, _ in first)))
        self._size, apart = images[0].shape[1:], held_out(len(examples))
        self._regression = LinearDecoder(self.maps, examples, images)
        self._network: Network | None = None
        self.network_share, self.improving = 0.0, False
        if len(examples) + len(first) < _FEWEST_FOR_NETWORK or not apart:
            return
        linear = LinearDecoder(self.maps, examples[apart:], images[apart:])
        linear_guesses = torch.stack([linear(one) for one in examples[:apart]])
        truths = stacked(images, apart)
        error = truths - linear_guesses
        variance = (truths - self._regression.mean_image).square().mean()
        unexplained = error.square().mean() / variance.clamp(min=1e-12)
        with seeded_torch(0, "decoder"):
            pairs = chain(zip(examples, images, strict=True), first, generated)
            self._network = self._trained(pairs, apart, steps, min(1.0, float(unexplained)))
        change = torch.stack([self._by_network(one) for one in examples[:apart]]) - linear_guesses
        share = (change * error).sum() / change.square().sum().clamp(min=1e-12)
        self.network_share = float(share.clamp(0, 1))

    def _trained(
        self, examples: Iterable[TrainingPair], apart: int, steps: int, unexplained: float
    ) -> Network:
        network, maps, pictures = None, [], []
        for message, picture in islice(examples, self.maps.most_examples()):
            maps.append(self.maps(message))
            network = network or Network(self.maps.grid, maps[0].shape[2], max(self._size)).to(self._device)
            pictures.append((255 * resized(picture[None], network.size)[0]).round().byte())
            if len(pictures) * pictures[0].numel() > _MOST_PICTURE_BYTES:
                break
        assert network
        # The less a regression explains, the more a network would learn by heart, so the more jitter it gets.
        jitter = unexplained * max(0.0, 1 - len(maps) / _ENOUGH_EXAMPLES)
        steps = min(steps, _MOST_EPOCHS * len(maps))
        self.improving = network.learn(maps, pictures, max(2, apart), steps, jitter)
        return network

    def _by_network(self, message: Received) -> Tensor:
        assert self._network
        return resized(self._network(self.maps(message)[None]), self._size)[0]

    def __call__(self, message: Received) -> Tensor:
        """Return an image, shape (3, side, side)."""
        message = self.maps.located(message)
        picture = self._regression(message)
        if self.network_share:
            picture = picture.lerp(self._by_network(message), self.network_share)
        return picture.clamp(0, 1)
