"""Matching messages against a gallery, by many rules."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional
from torch.nn.utils.rnn import pad_sequence

from bodhi_exp.attacks.messages.received import Received
from bodhi_exp.core.geometry import squared_distances
from bodhi_exp.core.linear import Pca

_COMPONENTS, _SIDE = 192, 8
_REACH = 0.2  # of the image's side: how far another view may have moved a token


def thinned(one: Received) -> Received:
    """Reduce a message to about 64 rows at most, as each is compared with every row of every candidate."""
    factor = -(-max(one.grid) // _SIDE)
    coarse = -(-one.grid[0] // factor), -(-one.grid[1] // factor)
    if one.cells is not None:
        return one if factor == 1 else one.pooled(coarse)
    return one.rows(torch.arange(0, len(one.values), -(-len(one.values) // _SIDE**2)))


def layout(one: Received, *, centred: bool) -> Received:
    """Return the angles between every two cells, as one row. No rotation or order of the channels changes them."""
    thin = thinned(one)
    assert thin.cells is not None
    placed = thin.cells >= 0
    values = thin.values[placed]
    units = functional.normalize(values - centred * values.mean(dim=0), dim=1, eps=1e-30)
    table = units.new_zeros(len(thin.mask), units.shape[1]).index_copy(0, thin.cells[placed], units)
    cosines = (table @ table.T).reshape(1, -1)
    return Received(cosines - cosines.mean(), None, (1, 1))


class TokenIndex:
    """The candidates' messages, reduced to principal components for quick matching."""

    def __init__(self, candidates: Sequence[Received]) -> None:
        thin = list(map(thinned, candidates))
        self._pca = Pca.of(torch.cat([one.values for one in thin]), _COMPONENTS)
        self._grid = thin[0].grid if all(one.cells is not None for one in thin) else None
        self._shown = pad_sequence([torch.ones(len(one.values), dtype=torch.bool) for one in thin], True)
        self._cells = pad_sequence(
            [torch.zeros(1) if one.cells is None else one.cells for one in thin], True
        ).long()
        tokens = pad_sequence([self._pca(one.values) for one in thin], batch_first=True)
        self._units = [functional.normalize(x, dim=-1) for x in self._scalings(tokens)]
        means = torch.stack([self._pca(one.values.mean(dim=0)) for one in candidates]).nan_to_num()
        self._means = self._scalings(means)

    def _scalings(self, components: Tensor) -> list[Tensor]:
        """As they are, and whitened."""
        return [components, components / self._pca.deviations.clamp(min=1e-5)]

    def likeness(self, message: Received) -> Tensor:
        """Return each candidate's score under every rule of matching, shape (rules, candidates)."""
        one, scores = thinned(message), []
        anywhere = self._shown[:, None].expand(-1, len(one.values), -1)
        nearby = anywhere
        if one.cells is not None and one.grid == self._grid:
            close = squared_distances(one.grid) <= (_REACH * max(one.grid)) ** 2
            # Row and column 0 are for the class tokens, which match each other.
            close = torch.block_diag(torch.ones(1, 1, dtype=torch.bool), close)
            sent, known = one.cells.clamp(min=-1) + 1, self._cells.clamp(min=-1) + 1
            nearby = anywhere & close[sent][:, known].transpose(0, 1)
        for ours, theirs in zip(self._scalings(self._pca(one.values)), self._units, strict=True):
            cosines = (theirs @ functional.normalize(ours, dim=-1).T).mT  # (candidates, sent, cells)
            for allowed in (anywhere, nearby):
                counted = cosines * allowed
                # Each token's best match, in either direction; and the plain mean, which bears more noise.
                scores += [
                    counted.amax(dim=2).mean(dim=1),
                    counted.amax(dim=1).sum(dim=1) / self._shown.sum(dim=1).clamp(min=1),
                    counted.sum(dim=(1, 2)) / allowed.sum(dim=(1, 2)).clamp(min=1).sqrt(),
                ]
        for ours, theirs in zip(
            self._scalings(self._pca(message.values.mean(dim=0))), self._means, strict=True
        ):
            cosine = functional.cosine_similarity(theirs, ours[None])
            scores += [cosine, cosine.abs(), -(theirs - ours).norm(dim=1)]
        return torch.stack(scores).nan_to_num(0, 0, 0)
