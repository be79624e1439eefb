"""What an attacker learns about a defence by running public images with and without it."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import partial

import torch
from scipy.optimize import linear_sum_assignment
from torch import Tensor

from bodhi_exp.attacks.messages.descriptions import Descriptor, Ranks, profiles
from bodhi_exp.attacks.messages.received import Received
from bodhi_exp.core.linear import LinearMap

MOSTLY, WHOLLY = 0.5, 0.9  # shares of the features' variance
ROWS = 4096  # to fit on
_MOVED = 0.9  # the best pairing's distance, as a share of its rivals'
_ENOUGH, _CLEARLY = 0.95, 0.05  # a share that ends the search, and a gain that is no luck

# From a message and the same without the stages, to the row that each of its rows stands for.
Pairing = Callable[[Received, Received], Received]


def _pair_in_place(one: Received, bare: Received) -> Received:
    """Rows stay where they are. On another grid, each stands for the mean of the cells below it."""
    if len(one.values) == len(bare.values):
        return replace(one, values=bare.values)
    mean = bare.values.mean(dim=0)
    if one.cells is None or bare.cells is None:
        return replace(one, values=mean.expand(len(one.values), -1))
    moved = bare.pooled(one.grid) if one.grid < bare.grid else bare.on(one.grid)
    return replace(one, values=moved.rows_at(one.cells, mean))


def _distances(description: Descriptor, one: Received, bare: Received) -> Tensor | None:
    ours, theirs = description(one.values).float(), description(bare.values).float()
    comparable = len(ours) <= len(theirs) and ours.shape[1] == theirs.shape[1]
    return torch.cdist(ours, theirs).nan_to_num(posinf=1e15).square() if comparable else None


def _pairing_by(description: Descriptor) -> Pairing:
    """Pair each row with the one that is most like it under a description."""

    def pair(one: Received, bare: Received) -> Received:
        distances = _distances(description, one, bare)
        if distances is None:
            return _pair_in_place(one, bare)
        return bare.rows(torch.from_numpy(linear_sum_assignment(distances)[1]))

    return pair


def _seem_moved(description: Descriptor, own: Sequence[Received], bare: Sequence[Received]) -> bool:
    """Tell whether rows resemble others of their own image more than the row in their place, or another image's."""

    def least(distances: Iterable[Tensor]) -> float:
        return sum(float(one[linear_sum_assignment(one)].sum()) for one in distances)

    def between(others: Sequence[Received]) -> list[Tensor]:
        found = map(partial(_distances, description), own[:8], others)
        return [distances for distances in found if distances is not None]

    right = between(bare)
    in_place = sum(float(one.diagonal().sum()) for one in right)
    if sum(float(one.amin(dim=1).sum()) for one in right) >= _MOVED * in_place:
        return False  # no pairing beats each row's nearest, and the assignments take seconds
    best = least(right)
    return best < _MOVED * in_place and best < _MOVED * least(between([*bare[1:], bare[0]]))


def _identity(values: Tensor) -> Tensor:
    return values


def _share(predict: Descriptor, pair: Pairing, own: Sequence[Received], bare: Sequence[Received]) -> float:
    """Return the share of the variance between images that a map restores.

    Its error is set against that on the wrong image, so nothing is earned for what all images have in common,
    or by a pairing that finds something similar in any image.
    """
    right = wrong = 0.0
    for one, truth, other in zip(own, bare, [*bare[1:], bare[0]], strict=True):
        guess = predict(one.values)
        right += float((guess - pair(one, truth).values).square().mean())
        wrong += float((guess - pair(one, other).values).square().mean())
    return max(0.0, (wrong - right) / (wrong + right)) if 0 < wrong + right < torch.inf else 0.0


@dataclass(frozen=True)
class _Fit:
    pairing: Pairing
    predict: Descriptor
    share: float


def similarity_in_any_order(first: Sequence[Received], second: Sequence[Received]) -> float:
    """Return how far two draws of each image hold the same rows, in whatever order, from 0 to 1."""
    ranks = Ranks([one.values for one in first])
    ours, theirs = ([replace(one, values=ranks(one.values)) for one in side] for side in (first, second))
    if not _seem_moved(_identity, ours, theirs):
        return 0.0
    return _share(_identity, _pairing_by(_identity), ours, theirs)


def _best_fit(pairing: Pairing, own: Sequence[Received], bare: Sequence[Received], held: int) -> _Fit:
    """Fit a map from values, or else from their ranks, on all but the first `held` images, and score it on those."""
    fits = []
    if own[0].values.shape[1] == bare[0].values.shape[1]:
        fits.append(_Fit(pairing, _identity, _share(_identity, pairing, own[:held], bare[:held])))
    if len(own) - held >= 2:
        inputs = [one.values for one in own[held:]]
        targets = torch.cat([paired.values for paired in map(pairing, own[held:], bare[held:])])
        held_out = torch.arange(len(targets)) < max(1, len(targets) // 5)

        def fitted(describe: Descriptor) -> _Fit:
            linear = LinearMap.fit(torch.cat(list(map(describe, inputs))), targets, held_out)

            def predict(values: Tensor) -> Tensor:
                return linear(describe(values))

            return _Fit(pairing, predict, _share(predict, pairing, own[:held], bare[:held]))

        if all(fit.share < _ENOUGH for fit in fits):
            fits.append(fitted(_identity))
        if all(fit.share < _ENOUGH for fit in fits):
            fits.append(fitted(Ranks(inputs)))
    mean = bare[0].values.mean(dim=0)
    return max(fits, key=lambda fit: fit.share, default=_Fit(pairing, lambda x: mean.expand(len(x), -1), 0.0))


def held_out_images(count: int) -> int:
    """Return how many of its first images a restorer keeps for scoring."""
    return min(count, max(2, count // 4))


class Restorer:
    """A map from a defended message back to the tokens that went into the stages.

    Args:
        own: Public images' messages.
        bare: The same without the mechanism and the codec.
        made_up: Further such pairs, from tokens that are no image's. They are fitted on, and never scored.

    Attributes:
        share: How much of the tokens' variance it restores, on public images that it was not fitted on.
        displaced: Whether rows have left their places, as in a shuffle.
    """

    def __init__(
        self,
        own: Sequence[Received],
        bare: Sequence[Received],
        made_up: Sequence[tuple[Received, Received]] = (),
    ) -> None:
        count = max(8, ROWS // max(len(one.values) for one in (*own, *bare)))
        self._least, self._most = torch.cat([one.values for one in bare[:count]]).float().aminmax(dim=0)
        self._grid, held = bare[0].grid, held_out_images(len(own[:count]))
        own = [*own[:count], *(one for one, _ in made_up)]
        bare = [*bare[:count], *(one for _, one in made_up)]
        self._best = _best_fit(_pair_in_place, own, bare, held)
        for description in (_identity, profiles):
            if self._best.share < WHOLLY and _seem_moved(description, own, bare):
                fit = _best_fit(_pairing_by(description), own, bare, held)
                if fit.share > self._best.share + _CLEARLY:
                    self._best = fit
        self.share, self.displaced = self._best.share, self._best.pairing is not _pair_in_place

    def restored(self, one: Received) -> Received:
        """Return a message whose values are mapped back to an estimate of the undefended tokens."""
        values = self._best.predict(one.values).float()
        # A channel that never varies would come back as faint noise, which standardising would blow up.
        return replace(one, values=torch.where(self._least == self._most, self._least, values))

    def in_order(self, one: Received, bare: Received) -> Received:
        """Give each row its true cell, as the attacker can for its own images."""
        paired = self._best.pairing(one, bare) if self.displaced else one
        return replace(one, cells=paired.cells, grid=paired.grid)

    def unordered(self, one: Received) -> Received:
        """Forget the places that a message claims, if they are not the true ones."""
        return replace(one, cells=None, grid=self._grid) if self.displaced else one

    def sorted_like(self, one: Received, bare: Received) -> Received:
        """Put shuffled rows back in the order of their cells."""
        cells = self.in_order(one, bare).cells
        if not self.displaced or cells is None:
            return one
        return replace(one, values=one.values[cells.argsort()])
