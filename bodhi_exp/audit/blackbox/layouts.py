"""Whether a batch of copies is a fair way to call a mechanism. These only choose the game, and prove nothing."""

import math
from dataclasses import replace

import torch
from torch import Tensor

from bodhi_exp.audit.blackbox.draws import REFUSALS, BatchLayout, OutputSampler
from bodhi_exp.audit.blackbox.scores import Moments

_CALLS, _SINGLE_CALLS = 12, 100


def _calls(sampler: OutputSampler, value: Tensor, size: int) -> Tensor:
    """Return the outputs of a few batches, shape (calls, rows, width)."""
    return torch.stack([next(sampler.batches(value, size)) for _ in range(_CALLS)])


def _twins(calls: Tensor) -> BatchLayout | None:
    """Find two rows whose outputs are equal in every call, though no two calls are."""
    rows = calls.sum(dim=2, dtype=torch.float64).T.tolist()
    first: dict[tuple[float, ...], int] = {}
    for index, row in enumerate(rows):
        if (earlier := first.setdefault(tuple(row), index)) != index and len(set(row)) == _CALLS:
            return BatchLayout(len(rows), index, earlier)
    return None


def sharing_noise(sampler: OutputSampler, value: Tensor) -> BatchLayout | None:
    """Return the smallest batch in which one row's output gives another's noise away, if there is one."""
    calls = _calls(sampler, value, sampler.rows)
    if (rows := calls.shape[1]) < 2 or not calls.isfinite().all():
        return None
    if found := _twins(calls):
        smaller = (_twins(_calls(sampler, value, size)) for size in (2, 4, 16, 64) if size < rows)
        return next(filter(None, smaller), found)
    between, within = calls.mean(dim=1).var(dim=0).sum(), calls.var(dim=1).mean(dim=0).sum()
    return BatchLayout(2, 1) if between * rows > 5 * within else None


def differs_alone(sampler: OutputSampler, value: Tensor) -> bool:
    """Tell whether an input's output is another in a batch of one, as when a norm is taken down the batch."""
    try:
        alone = replace(sampler, layout=BatchLayout()).draw(value, _SINGLE_CALLS)
    except REFUSALS:  # as batch normalisation does
        return False
    batched = sampler.draw(value, _SINGLE_CALLS)
    if alone.shape != batched.shape:
        return False
    moments = Moments.of(alone, batched)
    spreads, squares = moments.variances.sum(dim=1), moments.strength.square()
    moved = squares.mean() > 1.1 + 8 * math.sqrt(2 / len(squares)) or squares.max() > 36
    return bool(moved or spreads[0] < spreads[1] / 3)
