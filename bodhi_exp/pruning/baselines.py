"""Policies that ignore the image's content."""

import math
from dataclasses import dataclass
from typing import Self

import torch

from bodhi_exp.core.streams import stream
from bodhi_exp.pruning.base import AtRatio, Policy, Selection, View


@dataclass(frozen=True, kw_only=True)
class KeepAll(Policy):
    """No pruning: every token is sent."""

    @property
    def label(self) -> str:
        return "none"

    def select(self, view: View) -> Selection:
        return Selection(torch.arange(len(view.encoded.tokens)))

    def keeping(self, share: float) -> Self:
        return self


@dataclass(frozen=True, kw_only=True)
class DropAll(Policy):
    """Sends nothing of the image: the baseline of the question alone."""

    keep_positions: bool = False

    def select(self, view: View) -> Selection:
        return Selection(torch.arange(0))

    def keeping(self, share: float) -> Self:
        return self


@dataclass(frozen=True, kw_only=True)
class Random(AtRatio):
    """Keeps random tokens. It draws once per image, since a draw per question would reveal ever more."""

    def select(self, view: View) -> Selection:
        order = stream(view.seed, "pruning", view.picture.content).permutation(len(view.encoded.tokens))
        return Selection(torch.from_numpy(order[: self.count(view)]).sort().values)


@dataclass(frozen=True, kw_only=True)
class Uniform(AtRatio):
    """Keeps tokens on an even lattice. A plain stride through the rows would give stripes."""

    def select(self, view: View) -> Selection:
        (rows, columns), count = view.encoded.grid, self.count(view)
        lines = min(rows, math.ceil(math.sqrt(count * rows / columns)))
        kept = []
        for line in range(lines):
            row = (2 * line + 1) * rows // (2 * lines)
            share = (line + 1) * count // lines - line * count // lines
            shift = 1 + 2 * (line % 2)  # in quarters of a step, to stagger the lines
            kept += [row * columns + (4 * step + shift) * columns // (4 * share) for step in range(share)]
        return Selection(torch.tensor(kept))
