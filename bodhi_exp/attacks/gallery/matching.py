"""Matching messages against a gallery, by many rules."""

import math
from collections.abc import Iterable
from functools import lru_cache

import torch
from torch import Tensor
from torch.nn import functional
from torch.nn.utils.rnn import pad_sequence

from bodhi_exp.attacks.messages.received import Received
from bodhi_exp.core.geometry import Grid, squared_distances
from bodhi_exp.core.linear import PrincipalComponents

_COMPONENTS, _SIDE = 192, 8
_REACH = 0.2  # of the image's side: how far another view may have moved a token


def thinned(one: Received) -> Received:
    """Reduce a message to about 64 rows at most, as each is compared with every row of every candidate."""
    factor = math.ceil(max(one.grid) / _SIDE)
    coarse = math.ceil(one.grid[0] / factor), math.ceil(one.grid[1] / factor)
    if one.cells is not None:
        return one if factor == 1 else one.pooled(coarse)
    return one.rows(torch.arange(0, len(one.values), math.ceil(len(one.values) / _SIDE**2)))


def layout(one: Received, *, centred: bool) -> Received:
    """Return the angles between every two cells, as one row. No rotation or order of the channels changes them."""
    thin = thinned(one)
    assert thin.cells is not None
    placed = thin.cells >= 0
    values = thin.values[placed]
    if centred:
        values = values - values.mean(dim=0)
    units = functional.normalize(values, dim=1, eps=1e-30)
    table = units.new_zeros(len(thin.mask), units.shape[1]).index_copy(0, thin.cells[placed], units)
    cosines = (table @ table.T).reshape(1, -1)
    return Received(cosines - cosines.mean(), None, (1, 1))


@lru_cache(maxsize=8)
def _within_reach(grid: Grid) -> Tensor:
    """Return 1 for two cells that may show the same thing in two views. Row and column 0 are for class tokens."""
    close = squared_distances(grid) <= (_REACH * max(grid)) ** 2
    reach: Tensor = torch.block_diag(torch.ones(1, 1), close.float())
    return reach


class TokenIndex:
    """The candidates' messages, reduced to principal components for quick matching on a device."""

    def __init__(self, candidates: Iterable[Received], device: torch.device) -> None:
        thin, whole = zip(*((thinned(one), one.values.mean(dim=0)) for one in candidates), strict=True)
        self._device = device
        self._pca = PrincipalComponents.of(torch.cat([one.values for one in thin]), _COMPONENTS)
        # Candidates may differ in their number of rows. The padding is 0, and so are its cosines.
        tokens = pad_sequence([self._pca(one.values) for one in thin], batch_first=True)
        self._units = [functional.normalize(x, dim=-1).to(device) for x in self._scalings(tokens)]
        self._rows = torch.tensor([len(one.values) for one in thin], device=device)
        means = self._pca(torch.stack(whole)).nan_to_num()
        self._means = self._scalings(means)
        self._grid, self._reach = None, torch.empty(0)
        self._last_nearby: tuple[Tensor, Tensor, Tensor] | None = None
        cells = [one.cells for one in thin if one.cells is not None]
        if len(cells) == len(thin):
            self._grid = thin[0].grid
            reach = [_within_reach(self._grid)[own.clamp(min=-1) + 1] for own in cells]
            self._reach = pad_sequence(reach, batch_first=True).to(device)  # (candidates, rows, 1 + cells)

    def _scalings(self, components: Tensor) -> list[Tensor]:
        """As they are, and whitened."""
        return [components, components / self._pca.deviations.clamp(min=1e-5)]

    def _token_scores(self, cosines: Tensor, pairs: Tensor) -> list[Tensor]:
        """Return each token's best match, in either direction; and the plain sum, which bears more noise.

        Args:
            cosines: Shape (candidates, their rows, the message's rows); 0 where a pair does not count.
            pairs: How many pairs count, shape (candidates,).
        """
        return [
            cosines.amax(dim=1).mean(dim=1),
            cosines.amax(dim=2).sum(dim=1) / self._rows.clamp(min=1),
            cosines.sum(dim=(1, 2)) / pairs.clamp(min=1).sqrt(),
        ]

    def _nearby(self, cells: Tensor) -> tuple[Tensor, Tensor]:
        """Return 1 where a candidate's row is within reach of a message's, and each candidate's count of those."""
        # Unpruned messages all have the same cells.
        if self._last_nearby is None or not torch.equal(cells, self._last_nearby[0]):
            columns = cells.to(self._device).clamp(min=-1) + 1
            nearby = self._reach.gather(2, columns.expand(*self._reach.shape[:2], -1))
            self._last_nearby = cells, nearby, nearby.sum(dim=(1, 2))
        return self._last_nearby[1:]

    def similarity(self, message: Received) -> Tensor:
        """Return each candidate's score under every rule of matching, shape (rules, candidates)."""
        one, scores = thinned(message), []
        for ours, theirs in zip(self._scalings(self._pca(one.values)), self._units, strict=True):
            cosines = theirs @ functional.normalize(ours, dim=-1).T.to(self._device)
            anywhere = self._token_scores(cosines, self._rows * len(ours))
            scores += anywhere
            if one.cells is None or one.grid != self._grid:
                scores += anywhere
            else:
                nearby, pairs = self._nearby(one.cells)
                scores += self._token_scores(cosines.mul_(nearby), pairs)
        mean = self._pca(message.values.mean(dim=0))
        for ours, theirs in zip(self._scalings(mean), self._means, strict=True):
            cosine = functional.cosine_similarity(theirs, ours[None])
            scores += [cosine, cosine.abs(), -(theirs - ours).norm(dim=1)]
        return torch.stack([score.cpu() for score in scores]).nan_to_num(0, 0, 0)
