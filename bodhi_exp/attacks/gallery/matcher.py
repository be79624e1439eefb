"""An attacker that holds a gallery: every way in which it reads a message, whatever the defence."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property, partial
from itertools import chain
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from bodhi_exp.attacks.gallery.matching import TokenIndex, layout
from bodhi_exp.attacks.messages.descriptions import Descriptor, invariants
from bodhi_exp.attacks.messages.received import Received
from bodhi_exp.attacks.messages.restoration import WHOLLY, Restorer
from bodhi_exp.attacks.messages.sender import Messages
from bodhi_exp.attacks.view import AttackerView
from bodhi_exp.core.geometry import Grid

Transform = Callable[[Received], Received]


def _through(description: Descriptor) -> Transform:
    return lambda one: replace(one, values=description(one.values))


def _as_one_row(one: Received) -> Received:
    """For a defence that mixes the cells, after which only the whole message keeps its geometry."""
    return Received(one.values.reshape(1, -1), None, (1, 1))


def _text(one: Received) -> Received:
    """At a cut, the positions after the image have attended to it."""
    assert one.text is not None
    return Received(one.text, None, (1, 1))


def _within(view: Received, outline: Tensor) -> Received:
    """Leave out a view's rows that lie outside its outline."""
    if view.cells is None or len(view.mask) != len(outline):
        return view
    return view.rows(outline[view.cells.clamp(min=0)])


class _Form(NamedTuple):
    """What decides whether a reading applies to a message. `grid` is None if its rows have no cells."""

    shape: torch.Size
    grid: Grid | None
    has_text: bool


@dataclass(frozen=True)
class Matcher:
    """Scores a message against each candidate picture, by many rules, with and without the defence on those.

    Args:
        plain: Another view of each candidate, with no defence.
        defended: The same views through the defence, if there is one.
        outlines: The cells of each view that show anything, shape (candidates, cells).
        forms: Those of all the defended messages. A reading is used only if it applies to each.
    """

    plain: Messages
    defended: Messages | None
    restorer: Restorer | None
    outlines: Tensor
    forms: set[_Form]
    device: torch.device

    @classmethod
    def of(cls, view: AttackerView) -> "Matcher":
        """Run a view's gallery through the client, with and without its defence."""
        plain = view.query(view.gallery, defended=False)
        defended = view.query(view.gallery) if view.is_defended else None
        forms = {
            _Form(one.values.shape, None if one.cells is None else one.grid, one.text is not None)
            for one in chain(view.examples, view.intercepted, defended or ())
        }
        return cls(plain, defended, view.restorer(), view.outlines, forms, view.device)

    def _visible(self, views: Messages) -> Messages:
        return views.map(_within, self.outlines)

    def readings(self) -> Iterator[tuple[Transform, Messages]]:
        """Yield each way to read a message, with the views that it can then be compared with."""
        plain, restorer = self._visible(self.plain), self.restorer
        if {form.shape[1] for form in self.forms} <= {self.plain[0].values.shape[1]}:
            yield lambda one: one, plain
        if restorer and restorer.share:
            yield lambda one: restorer.restored(restorer.unordered(one)), plain
        if self.defended is None:
            return
        visible = self._visible(self.defended)
        if any(len(view.values) for view in visible):
            yield lambda one: one, visible
        readings: list[Transform] = []
        if all(form.has_text for form in self.forms):
            readings.append(_text)
        if restorer and restorer.share < WHOLLY:
            readings += map(_through, invariants(view.values for view in self.defended))
            if len({form.shape for form in self.forms}) == 1:
                readings.append(_as_one_row)
            grids = {form.grid for form in self.forms}
            if len(grids) == 1 and grids.isdisjoint([None, (1, 1)]):
                readings += [partial(layout, centred=centred) for centred in (False, True)]
        for reading in readings:
            yield reading, self._visible(self.defended.map(reading))

    @cached_property
    def _indexes(self) -> list[tuple[Transform, TokenIndex]]:
        return [(reading, TokenIndex(views, self.device)) for reading, views in self.readings()]

    @cached_property
    def _masks(self) -> list[Tensor]:
        """The candidates' outlines, and their kept cells: centred, of unit length, and of shape (candidates, cells)."""
        masks = [self.outlines.float()]
        if self.defended:
            masks.append(torch.stack([view.kept for view in self.defended]))
        return [functional.normalize(known - known.mean(dim=1, keepdim=True)) for known in masks]

    def by_mask(self, message: Received) -> Tensor:
        """Score the candidates by which cells were kept and nothing else, shape (rules, candidates).

        A pruner may leave a hole of the region's shape, or choose alike in two views of a picture.
        """
        kept = message.kept
        scores = [known @ (kept - kept.mean()) for known in self._masks if known.shape[1] == len(kept)]
        return torch.stack([torch.zeros(len(self.plain)), *scores, *(-score for score in scores)])

    @cached_property
    def _grids(self) -> list[Grid]:
        return [one.own_grid or one.grid for one in self.plain]

    def _by_shape(self, message: Received) -> Tensor:
        """Where the grid follows the image's shape, that alone narrows the gallery, whatever the values are."""
        if len(set(self._grids)) == 1:
            return torch.empty(0, len(self.plain))
        apart = torch.tensor(self._grids).log() - torch.tensor(message.own_grid or message.grid).log()
        return -torch.stack([(apart[:, 0] - apart[:, 1]).abs(), apart.abs().sum(dim=1)])

    def __call__(self, message: Received) -> Tensor:
        """Return each candidate's score under every rule, shape (rules, candidates)."""
        by_values = (index.similarity(reading(message)) for reading, index in self._indexes)
        return torch.cat([self.by_mask(message), self._by_shape(message), *by_values])
