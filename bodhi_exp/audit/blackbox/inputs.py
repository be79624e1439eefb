"""Pairs of inputs whose outputs a faulty mechanism is likely to leave distinguishable."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from bodhi_exp.core.arrays import as_tensor
from bodhi_exp.core.errors import InputError, require
from bodhi_exp.core.streams import stream

HUGE, LARGE = 1e6, 1e3  # each beyond any clip, so that what grows between them was not clipped


@dataclass(frozen=True, eq=False)
class Pair:
    """Two neighbouring inputs. `kind` is "axis", "diagonal", "signs", "zero" or "given"."""

    first: Tensor
    second: Tensor
    words: str
    kind: str = "given"
    size: float = math.nan


def on_axis(shape: Sequence[int], index: int, size: float = HUGE) -> Pair:
    """Return the pair with +size and -size in the flat position `index`, and zeros elsewhere."""
    values = torch.zeros(math.prod(shape)).index_fill_(0, torch.tensor(index), size).reshape(*shape)
    return Pair(
        values, -values + 0, f"{size:g} and {-size:g} in value {index}, with 0 elsewhere", "axis", size
    )


def candidates(shape: Sequence[int], seed: int) -> Iterator[Pair]:
    """Yield the pairs to try when the user gives none: single values, diagonals, zeros and random signs."""
    ones, count = torch.ones(*shape), math.prod(shape)
    for size in (HUGE, LARGE, 3, 0.3):
        yield on_axis(shape, 0, size)
        if count > 1:
            yield Pair(size * ones, -size * ones, f"all values {size:g} and all {-size:g}", "diagonal", size)
    spike = on_axis(shape, 0).first
    yield Pair(0 * ones, spike, f"all zeros, and {HUGE:g} in value 0", "zero", HUGE)
    if count > 1:
        yield on_axis(shape, count - 1)
        yield Pair(0 * ones, HUGE * ones, f"all zeros, and all values {HUGE:g}", "zero", HUGE)
        signs = torch.from_numpy(stream(seed, "signs").choice([-HUGE, HUGE], count)).float().reshape(*shape)
        yield Pair(signs, -signs, f"values of ±{HUGE:g} with random signs, and their opposite", "signs", HUGE)


def against_zeros(pair: Pair) -> Pair:
    """Return the pair for a budget whose neighbours are an input and zeros."""
    if pair.kind == "zero":
        return pair
    return replace(pair, second=0 * pair.first, words=f"the first of ({pair.words}), and all zeros")


def given_pairs(pairs: Any) -> list[Pair]:
    """Return a user's pairs, checked. They may hold NaN and infinity."""
    found = []
    for number, pair in enumerate(pairs):
        two = hasattr(pair, "__len__") and len(pair) == 2
        require((two, f"pairs[{number}] is not two inputs: give pairs=[(first, second), ...]."))
        first, second = (torch.atleast_1d(as_tensor(x, f"pairs[{number}]").float().cpu()) for x in pair)
        if first.shape != second.shape:
            raise InputError(f"pairs[{number}] has the shapes {[*first.shape]} and {[*second.shape]}.")
        found.append(Pair(first, second, f"pair {number} of those given"))
    require((found, "pairs is empty: give some, or None to take any two inputs as neighbours."))
    return found
