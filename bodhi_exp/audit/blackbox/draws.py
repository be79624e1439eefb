"""Calling the mechanism, in batches."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from bodhi_exp.core.arrays import as_tensor, widened
from bodhi_exp.core.errors import require

_VALUES_IN_A_BATCH, _MOST_ROWS = 1 << 19, 250
_LOOKS = 12  # calls, to tell whether the rows of a batch are independent


@dataclass
class Sampler:
    """
    Args:
        rows: The most inputs in one call.
        beside_zeros: Give each input a call of its own, with a row of zeros, and take the two outputs' difference.
            That is the game against a mechanism whose rows share their noise.
    """

    mechanism: Callable[[Tensor], Any]
    device: torch.device
    rows: int = _MOST_ROWS
    beside_zeros: bool = False

    def _call(self, batch: Tensor) -> Tensor:
        output = self.mechanism(batch.to(self.device))
        require(
            (
                hasattr(output, "shape"),
                f"The mechanism returned a {type(output).__name__}: return a tensor or an array.",
            )
        )
        values = as_tensor(output, "The mechanism's output")
        values = values.dequantize() if values.is_quantized else values
        problem = f"The mechanism gave the shape {[*values.shape]} for {len(batch)} inputs: return one row for each."
        require((values.ndim and len(values) == len(batch) and values.numel(), problem))
        # A copy of the user's own buffer, which it may fill again.
        return widened(values).to("cpu", copy=True).reshape(len(batch), -1)

    def batches(self, value: Tensor, count: int) -> Iterator[Tensor]:
        """Yield `count` outputs for an input, in parts of shape (rows, width)."""
        rows = max(1, min(self.rows, _VALUES_IN_A_BATCH // value.numel()))
        for first in range(0, count, rows):
            size = min(rows, count - first)
            if self.beside_zeros:
                pairs = (self._call(torch.stack([value, torch.zeros_like(value)])) for _ in range(size))
                yield torch.stack([own - zeros for own, zeros in pairs])
            else:
                yield self._call(value.expand(size, *value.shape).clone())

    def draw(self, value: Tensor, count: int) -> Tensor:
        return torch.cat(list(self.batches(value, count)))

    def rows_share_noise(self, value: Tensor) -> bool:
        """Tell whether a batch's mean varies between calls far more than independent rows allow."""
        calls = torch.stack([next(self.batches(value, min(self.rows, 64))) for _ in range(_LOOKS)]).double()
        if (rows := calls.shape[1]) < 2 or not calls.isfinite().all():
            return False
        between, within = calls.mean(dim=1).var(dim=0).sum(), calls.var(dim=1).mean(dim=0).sum()
        return bool(between * rows > 5 * within)
