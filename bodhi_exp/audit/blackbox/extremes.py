"""How a mechanism takes NaN, infinity and the largest numbers. These glances only guide the game, and prove nothing."""

import math
from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from bodhi_exp.audit.blackbox.draws import REFUSALS, OutputSampler
from bodhi_exp.audit.blackbox.inputs import HUGE, Pair
from bodhi_exp.core.errors import InputError

_ROWS = 2  # batch normalisation refuses one


def _gives_itself_away(sampler: OutputSampler, value: Tensor) -> bool:
    """Tell whether an input's outputs are not finite, or huge as after a cast of NaN, unlike those of zeros."""
    try:
        usual, found = (sampler.draw(one, _ROWS) for one in (torch.zeros_like(value), value))
    except Exception:  # it may refuse such an input in any way
        return False
    return bool(usual.isfinite().all() and not (found.abs() <= HUGE * (1 + usual.abs().max())).all())


def overflowing_pairs(sampler: OutputSampler, shape: Sequence[int]) -> list[Pair]:
    """Return a pair with float32's largest number, if that overflows in the mechanism and smaller ones do not."""
    ones, largest = torch.ones(*shape), torch.finfo(torch.float32).max
    if _gives_itself_away(sampler, largest * ones) and not _gives_itself_away(sampler, HUGE**2 * ones):
        return [Pair(0 * ones, largest * ones, f"all zeros, and all values {largest:.2g}", "zero", largest)]
    return []


def beyond_the_numbers(sampler: OutputSampler, shape: Sequence[int]) -> list[str]:
    """Return a finding if NaN or infinity in an input shows in the output."""
    passed = []
    for name, number in {"NaN": math.nan, "infinity": math.inf}.items():
        value = torch.zeros(*shape)
        value.view(-1)[0] = number
        if _gives_itself_away(sampler, value):
            passed.append(name)
    if not passed:
        return []
    return [
        f"The verdict is for finite inputs. An input that holds {' or '.join(passed)} shows in the output, whatever "
        "the noise. If one can occur, no budget holds: replace such values first, as torch.nan_to_num does."
    ]


def allowing_refusals(sampler: OutputSampler, pairs: Sequence[Pair]) -> OutputSampler:
    """Return a sampler for which an error is an output too, if the mechanism refuses just one input of a pair."""
    for pair in pairs:
        widths, errors = [], []
        for value in (pair.first, pair.second):
            try:
                widths.append(replace(sampler, refusal_width=None).draw(value, _ROWS).shape[1])
            except InputError:
                raise
            except REFUSALS as error:
                errors.append(error)
        if not widths:
            raise errors[0]
        if errors:
            sampler = replace(sampler, refusal_width=widths[0])
    return sampler
