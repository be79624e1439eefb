"""An image that is sent more than once: what its messages have in common, and how a server joins them."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import cycle

import torch
from torch import Tensor

from bodhi_exp.attacks.messages.descriptions import Descriptor, invariants, lengths
from bodhi_exp.attacks.messages.received import Received
from bodhi_exp.attacks.messages.restoration import similarity_in_any_order
from bodhi_exp.client.pipeline import Request
from bodhi_exp.core.linear import moments

_STANDARD_ERRORS = 4  # since a dozen descriptions are tried
_MORE_REPEATABLE = 0.25
_FOLLOW_UPS = (
    "What is in the background?",
    "How many people are there?",
    "What color is the largest object?",
    "Is there any text?",
    "What is on the left?",
    "Where was this taken?",
    "What is on the right?",
    "Is there an animal?",
    "What is at the top?",
    "What is happening here?",
    "What is on the ground?",
    "Is it day or night?",
    "What is in the middle?",
    "Is there a vehicle?",
    "What is the smallest object?",
)


def redrawn(request: Request, count: int) -> list[Request]:
    """Return a request, and then copies with noise of their own: `count` in all."""
    keys = (f"{request.noise_key} query {number}" for number in range(1, count))
    return [request, *(replace(request, noise_key=key) for key in keys)]


def followed_up(request: Request, count: int) -> list[Request]:
    """Return what `redrawn` does, but with everyday questions in the copies, for which masks may differ."""
    first, *copies = redrawn(request, count)
    return [first, *(replace(one, question=text) for one, text in zip(copies, cycle(_FOLLOW_UPS)))]


def joined(messages: Sequence[Received]) -> Received:
    """Average an image's messages cell by cell, which thins the noise and joins the masks.

    All else is the first message's. Rows with no cells are averaged only if their number is the same.
    """
    first, cells = messages[0], [one.cells for one in messages if one.cells is not None]
    if len(cells) < len(messages):
        alike = [one.values for one in messages if one.values.shape == first.values.shape]
        return replace(first, values=torch.stack(alike).mean(dim=0))
    stacked = replace(first, values=torch.cat([one.values for one in messages]), cells=torch.cat(cells))
    return stacked.averaged()


def _repeatability(describe: Descriptor, first: Sequence[Received], second: Sequence[Received]) -> float:
    """Return the correlation between two draws of each image under a description, or 0 if it could be chance."""
    rows = min(len(one.values) for one in (*first, *second))

    def table(draws: Sequence[Received]) -> Tensor:
        """One line for each image, less what all images have in common."""
        lines = torch.stack([describe(one.values)[:rows].flatten() for one in draws]).double()
        return lines - lines.mean(dim=0)

    ours, theirs = table(first), table(second)
    products = ours @ theirs.T
    chance = products[~torch.eye(len(products), dtype=torch.bool)].std() * len(products) ** 0.5
    correlation = float(products.trace() / (ours.norm() * theirs.norm()))
    # Few images cannot reach the limit, but draws that are all but equal are no accident.
    return correlation if products.trace() > _STANDARD_ERRORS * chance or correlation > 0.99 else 0.0


def _agreement(first: Sequence[Received], second: Sequence[Received]) -> float:
    """Return the repeatability of the standardised values themselves."""
    spread = moments(torch.cat([one.values for one in first]).double())[1]
    return _repeatability(lambda values: values / spread, first, second)


def changes_form(first: Sequence[Received], second: Sequence[Received]) -> bool:
    """Tell whether two draws of each image differ by more than noise, as after a fresh shuffle or fresh signs.

    Such a change hides that the draws agree, but not from a description that is blind to it.
    """
    descriptions = [*invariants([one.values for one in first]), lengths]
    blind = [_repeatability(describe, first, second) for describe in descriptions]
    return max(*blind, similarity_in_any_order(first, second)) > _agreement(first, second) + _MORE_REPEATABLE


def rows_follow_cells(
    first: Sequence[Received], again: Sequence[Received], other: Sequence[Received]
) -> bool:
    """Tell whether a cell's row is much the same under another mask, so that it can be averaged across masks.

    Args:
        first, again: Two draws of each image under one question.
        other: A draw under another question.
    """
    sides: list[list[Received]] = [[], [], []]
    for trio in zip(first, again, other, strict=True):
        if any(one.cells is None for one in trio):
            return False
        shared = (trio[0].mask * trio[2].mask).nonzero()[:, 0]
        if len(shared):
            for side, one in zip(sides, trio, strict=True):
                assert one.cells is not None
                side.append(one.rows(torch.isin(one.cells, shared)))
    first, again, other = sides
    return len(first) < 2 or _agreement(first, other) >= _agreement(first, again) - _MORE_REPEATABLE
