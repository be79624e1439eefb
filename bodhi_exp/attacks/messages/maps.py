"""Messages as feature maps of one shape, which is how the image decoder and the reader of digits take them."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import cached_property

import torch
from scipy.optimize import linear_sum_assignment
from torch import Tensor
from torch.nn import functional

from bodhi_exp.attacks.messages.received import Received
from bodhi_exp.core.linear import PrincipalComponents, ridge

_COMPONENTS, _CLASS_COMPONENTS = 512, 64
_MOST_ROWS = 20_000  # to fit on
_MOST_VALUES = 150_000_000  # of a training set, in bfloat16


def _class_token(message: Received) -> Tensor:
    """Return the mean of the rows that stand for the whole image, or nothing."""
    rows = message.values[:0] if message.cells is None else message.values[message.cells < 0]
    return rows.mean(dim=0) if len(rows) else torch.empty(0)


class FeatureMaps:
    """Puts each row's principal components on its cell, and guesses the cells that a message does not give.

    Args:
        examples: The attacker's own messages, with their cells. If one has none, a message's mean row stands for
            the whole image.
    """

    def __init__(self, examples: Iterable[Received]) -> None:
        self._is_pooled, longest, first = False, 1, list[Received]()
        for example in examples:
            self._is_pooled |= example.cells is None
            longest = max(longest, len(example.values))
            if len(first) < max(8, _MOST_ROWS // longest):
                first.append(example)
        self._examples = examples = first[: max(8, _MOST_ROWS // longest)]
        classes = [_class_token(one) for one in examples]
        has_classes = all(map(len, classes)) and not self._is_pooled
        self._classes = (
            PrincipalComponents.of(torch.stack(classes), _CLASS_COMPONENTS) if has_classes else None
        )
        placed = [self._placed(example) for example in examples]
        self.grid = placed[0].grid
        rows = torch.cat([one.values for one in placed])
        self._pca = PrincipalComponents.of(rows, _COMPONENTS)
        self._usual = self._by_position(placed)
        lengths = self._pca(rows) / self._whitening
        self._usual_square = float(lengths.square().mean()) or 1.0

    def _by_position(self, placed: Sequence[Received]) -> Tensor:
        """Return each cell's usual token, shape (cells, components), since a transformer's tokens hold their position.

        It is drawn toward the overall mean as far as chance explains the difference, as it does in a convolution.
        """
        counts = torch.stack([one.mask for one in placed]).sum(dim=0)[:, None]
        means = sum(map(self._on_grid, placed), torch.zeros(())) / counts.clamp(min=1)
        variances = self._pca.deviations.square()
        by_chance = variances * (counts > 0).sum() / counts.sum()
        between = ((counts * means.square()).sum(dim=0) / counts.sum() - 1.5 * by_chance).clamp(min=0)
        return means * counts * between / (counts * between + variances)

    @property
    def _whitening(self) -> Tensor:
        """Half-way to white, so that weak components count and mere rounding does not."""
        deviations = self._pca.deviations
        return (deviations + 0.05 * deviations.mean()).sqrt()

    def _placed(self, message: Received) -> Received:
        if self._is_pooled:
            return Received(
                message.values.mean(dim=0, keepdim=True), torch.zeros(1, dtype=torch.long), (1, 1)
            )
        message = self.located(message)
        assert message.cells is not None
        return message.rows(message.cells >= 0)

    def _on_grid(self, placed: Received) -> Tensor:
        assert placed.cells is not None
        tokens = self._pca(placed.values)
        return tokens.new_zeros(len(placed.mask), tokens.shape[1]).index_copy(0, placed.cells, tokens)

    @cached_property
    def _locator(self) -> tuple[Tensor, Tensor | None]:
        """Return weights from a row's values to its cell, and unless rows come in order, each row's usual cells."""
        total, orders = len(self._usual), [one.cells for one in self._examples if one.cells is not None]
        tokens, cells = torch.cat([self._pca(one.values) for one in self._examples]), torch.cat(orders)
        targets = functional.one_hot(cells.clamp(min=-1) + 1, total + 1)[:, 1:].float()
        weights = ridge(tokens, targets, torch.arange(len(tokens)) < len(tokens) // 5)
        if all((order.diff() > 0).all() for order in orders):
            return weights, None
        places = torch.cat([torch.arange(len(order)) for order in orders])
        counts = torch.zeros(int(places.max()) + 1, total).index_add(0, places, targets)
        return weights, (counts / len(orders)).square()  # so that only a habit counts, and no coincidence

    def located(self, message: Received) -> Received:
        """Guess the cells that were not sent or not true: tokens may carry their position, or keep an order."""
        if message.cells is not None or self._is_pooled:
            return message
        count, total, (weights, usual) = len(message.values), len(self._usual), self._locator
        cost = -self._pca(message.values) @ weights
        if usual is None:
            in_order = (torch.arange(count)[:, None] + 0.5) / count
            cost += ((torch.arange(total) + 0.5) / total - in_order).square()
        else:
            cost[: len(usual)] -= usual[:count]
        rows, cells = map(torch.from_numpy, linear_sum_assignment(cost))
        return Received(message.values[rows], cells.sort().values if usual is None else cells, self.grid)

    def misplacement(self, examples: Iterable[Received]) -> float:
        """Return by how many cells `located` misses, on average, in messages whose true cells are known."""
        misses = []
        for example in map(self._placed, examples):
            guessed = self.located(replace(example, cells=None))
            if guessed.cells is not None and example.cells is not None:
                ours, true = (
                    torch.stack(torch.unravel_index(c, self.grid)) for c in (guessed.cells, example.cells)
                )
                misses.append((ours - true).float().norm(dim=0))
        return float(torch.cat(misses).mean()) if misses else 0.0

    def parts(self, message: Received) -> tuple[Tensor, Tensor, Tensor]:
        """Return the cells' tokens less the usual ones, which cells were sent, and the class token.

        Their shapes are (cells, components), (cells, 1) and (class components,). A dropped cell's token is 0.
        """
        placed, whole = self._placed(message), torch.empty(0)
        mask = placed.mask[:, None]
        if self._classes:
            token = _class_token(message)
            whole = self._classes(token if len(token) else self._classes.mean)
        return (self._on_grid(placed) - self._usual) * mask, mask, whole

    def __call__(self, message: Received) -> Tensor:
        """Return a network's input, shape (rows, columns, channels), whose values are of the order of 1."""
        tokens, mask, whole = self.parts(message)
        tokens = tokens / self._whitening
        # A transformer has a few very long tokens. They are shortened, but their length can still be told.
        tokens = tokens * (5 / (tokens.square().mean(dim=1, keepdim=True) + 4 * self._usual_square)).sqrt()
        if self._classes:
            whole = (whole / self._classes.deviations[0]).clamp(-4, 4)
        channels = torch.cat([1 - mask, whole.expand(len(mask), -1), tokens], dim=1)
        return channels.view(*self.grid, -1).bfloat16()

    def most_examples(self) -> int:
        """Return how many such inputs a training set has room for."""
        return max(64, _MOST_VALUES // self._usual.numel())
