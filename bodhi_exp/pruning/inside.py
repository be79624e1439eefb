"""Published pruners that work inside the decoder. Only their drops before a cut reduce what is sent."""

from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Self

import torch
from scipy.optimize import brentq

from bodhi_exp.core.constraints import Count, CountOrZero
from bodhi_exp.core.errors import InputError, require
from bodhi_exp.pruning.base import Budget, Policy, Ratio, Selection, View
from bodhi_exp.vlm.base import Vlm
from bodhi_exp.vlm.sequences import Thinning


@dataclass(frozen=True, kw_only=True)
class InsideDecoder(Policy):
    """A policy that drops tokens inside the decoder, by the attention of the prompt's last token.

    Args:
        ratio: The share that each drop removes of the tokens that reach it.
        budget: In place of `ratio`, the share that a layer gets on average, or as near to that as can be.
    """

    ratio: Ratio = 0.5
    budget: Budget | None = None
    min_tokens: CountOrZero = 0

    needs_vlm = True

    def conditions(self) -> list[tuple[object, str]]:
        fixed = (
            f"pruning={self.label} acts inside the decoder: leave pruning.stage and pruning.min_tokens out."
        )
        return [(self.stage == "after" and not self.min_tokens, fixed)]

    @abstractmethod
    def _drops(self, depth: int, share: float) -> Thinning: ...

    def thinning(self, depth: int) -> Thinning:
        def surplus(share: float) -> float:
            return self._drops(depth, share).mean_share(depth) - (self.budget or 1)

        if self.budget is None:
            return self._drops(depth, 1 - self.ratio)
        least = self._drops(depth, 0).mean_share(depth)
        if least > self.budget + 1e-9:
            problem = f"pruning={self.label} keeps {least:.1%} of the tokens before its first drop"
            raise InputError(f"{problem}, more than {self.budget:.1%}: choose earlier layers.")
        return self._drops(depth, 0.0 if surplus(0) >= 0 else brentq(surplus, 0, 1))

    def check(self, vlm: Vlm) -> None:
        drops = self._drops(vlm.depth, 1)
        problem = f"pruning={self.label} must drop before the last of the decoder's {vlm.depth} layers"
        usable = drops.layers and drops.layers[-1] + drops.after < vlm.depth
        require((usable, f"{problem}: choose earlier layers."))

    def select(self, view: View) -> Selection:
        return Selection(torch.arange(len(view.encoded.tokens)))

    def keeping(self, share: float) -> Self:
        return replace(self, budget=share)


@dataclass(frozen=True, kw_only=True)
class PyramidDrop(InsideDecoder):
    """PyramidDrop: drops tokens after each of `layers`, ranked by the next layer's attention.

    By default it drops after each quarter of the decoder's depth.
    """

    layers: Sequence[int] | None = None
    keep_positions: bool = False

    def conditions(self) -> list[tuple[object, str]]:
        rising = self.layers is None or all(a < b for a, b in pairwise([0, *self.layers]))
        return [*super().conditions(), (rising, f"layers={self.layers} must rise, from 1 or more.")]

    def _drops(self, depth: int, share: float) -> Thinning:
        quarters = sorted({(depth * part + 2) // 4 for part in (1, 2, 3)} - {0, depth})
        layers = quarters if self.layers is None else self.layers
        return Thinning(tuple(layers), share, after=False, renumbers=not self.keep_positions)


@dataclass(frozen=True, kw_only=True)
class FastV(InsideDecoder):
    """FastV: drops tokens once, after the first `layer` layers, ranked by the last one's attention.

    A `ratio` of 1 withdraws all visual tokens there.
    """

    layer: Count = 2

    def _drops(self, depth: int, share: float) -> Thinning:
        return Thinning((self.layer - 1,), share, after=True, renumbers=not self.keep_positions)
