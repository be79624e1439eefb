"""An attacker that holds a gallery: every way in which it reads a message, whatever the defence."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from itertools import chain

import torch
from torch import Tensor
from torch.nn import functional

from bodhi_exp.attacks.gallery.matching import TokenIndex, layout
from bodhi_exp.attacks.messages.descriptions import Description, invariants
from bodhi_exp.attacks.messages.received import Received
from bodhi_exp.attacks.messages.restoration import WHOLLY, Restorer
from bodhi_exp.attacks.view import AttackerView

Reading = Callable[[Received], Received]


def _through(description: Description) -> Reading:
    return lambda one: replace(one, values=description(one.values))


def _as_one_row(one: Received) -> Received:
    """For a defence that mixes the cells, after which only the whole message keeps its geometry."""
    return Received(one.values.reshape(1, -1), None, (1, 1))


def _text(one: Received) -> Received:
    """At a cut, the positions after the image have attended to it."""
    assert one.text is not None
    return Received(one.text, None, (1, 1))


def _one_of_each_form(messages: Iterable[Received]) -> list[Received]:
    """Return one message of each shape and grid that matters, which is all that `Matcher.examples` needs."""
    forms: dict[object, Received] = {}
    for one in messages:
        # Two shapes show that shapes vary, and all others show no more.
        is_usual = not forms or one.values.shape == next(iter(forms.values())).values.shape
        forms.setdefault((is_usual, one.cells is not None and one.grid, one.text is None), one)
    return list(forms.values())


@dataclass(frozen=True)
class Matcher:
    """Scores a message against each candidate picture, by many rules, with and without the defence on those.

    Args:
        plain: Another view of each candidate, with no defence.
        defended: The same views through the defence, if there is one.
        outlines: The cells of each view that show anything, shape (candidates, cells).
        examples: Some messages, from which it tells which readings apply.
    """

    plain: Sequence[Received]
    defended: Sequence[Received] | None
    restorer: Restorer | None
    outlines: Tensor
    examples: Sequence[Received]

    @classmethod
    def of(cls, view: AttackerView) -> "Matcher":
        """Run a view's gallery through the client, with and without its defence."""
        plain = view.query(view.gallery, defended=False)
        defended = view.query(view.gallery) if view.is_defended else None
        forms = _one_of_each_form(chain(view.examples, view.intercepted))
        return cls(plain, defended, view.restorer(), view.outlines, forms)

    def _visible(self, views: Sequence[Received]) -> list[Received]:
        return [
            view
            if view.cells is None or len(view.mask) != len(shown)
            else view.rows(shown[view.cells.clamp(min=0)])
            for view, shown in zip(views, self.outlines, strict=True)
        ]

    def readings(self) -> Iterator[tuple[Reading, list[Received]]]:
        """Yield each way to read a message, with the views that it can then be compared with."""
        plain, restorer = self._visible(self.plain), self.restorer
        if self.examples[0].values.shape[1] == self.plain[0].values.shape[1]:
            yield lambda one: one, plain
        if restorer and restorer.share:
            yield lambda one: restorer.restored(restorer.unordered(one)), plain
        if self.defended is None:
            return
        visible = self._visible(self.defended)
        if any(len(view.values) for view in visible):
            yield lambda one: one, visible
        readings: list[Reading] = []
        if all(one.text is not None for one in (*self.defended, *self.examples)):
            readings.append(_text)
        if restorer and restorer.share < WHOLLY:
            readings += map(_through, invariants([view.values for view in self.defended]))
            if len({one.values.shape for one in (*self.defended, *self.examples)}) == 1:
                readings.append(_as_one_row)
            grids = {one.cells is not None and one.grid for one in (*self.defended, *self.examples)}
            if len(grids) == 1 and grids.isdisjoint([False, (1, 1)]):
                readings += [partial(layout, centred=centred) for centred in (False, True)]
        for reading in readings:
            yield reading, self._visible(list(map(reading, self.defended)))

    @cached_property
    def _indexes(self) -> list[tuple[Reading, TokenIndex]]:
        return [(reading, TokenIndex(views)) for reading, views in self.readings()]

    def by_mask(self, message: Received) -> Tensor:
        """Score the candidates by which cells were kept and nothing else, shape (rules, candidates).

        A pruner may leave a hole of the region's shape, or choose alike in two views of a picture.
        """
        masks = [self.outlines.float()]
        if self.defended:
            masks.append(torch.stack([view.kept for view in self.defended]))
        scores = [
            functional.normalize(known - known.mean(dim=1, keepdim=True))
            @ (message.kept - message.kept.mean())
            for known in masks
            if known.shape[1] == len(message.mask)
        ]
        return torch.stack([torch.zeros(len(self.plain)), *scores, *(-score for score in scores)])

    def _by_shape(self, message: Received) -> Tensor:
        """Where the grid follows the image's shape, that alone narrows the gallery, whatever the values are."""
        grids = torch.tensor([one.own_grid or one.grid for one in (message, *self.plain)]).log()
        if (grids[1:] == grids[1]).all():
            return torch.empty(0, len(self.plain))
        apart = grids[1:] - grids[0]
        return -torch.stack([(apart[:, 0] - apart[:, 1]).abs(), apart.abs().sum(dim=1)])

    def __call__(self, message: Received) -> Tensor:
        """Return each candidate's score under every rule, shape (rules, candidates)."""
        by_values = (index.likeness(reading(message)) for reading, index in self._indexes)
        return torch.cat([self.by_mask(message), self._by_shape(message), *by_values])
