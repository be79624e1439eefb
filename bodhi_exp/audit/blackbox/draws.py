"""Calling the mechanism, in batches."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from bodhi_exp.core.arrays import as_tensor, widened
from bodhi_exp.core.errors import InputError, require

REFUSALS = (ValueError, AssertionError, RuntimeError, ArithmeticError)
_VALUES_IN_A_BATCH, _MOST_ROWS = 1 << 19, 250


@dataclass(frozen=True)
class BatchLayout:
    """A way to call the mechanism with one input at a time, in a batch of `size` rows of zeros.

    Args:
        twin: A row whose output is taken from the input's, as the two share their noise.
        row: Another place for the input.
    """

    size: int = 1
    twin: int | None = None
    row: int = 0


@dataclass(frozen=True)
class OutputSampler:
    """Draws outputs of the mechanism under test, flattened and on the CPU.

    Args:
        rows: The most inputs in one call.
        layout: How one input is given. By default a batch holds copies of it.
        refusal_width: If given, an error that the mechanism raises counts as an output of so many NaNs.
    """

    mechanism: Callable[[Tensor], Any]
    device: torch.device
    rows: int = _MOST_ROWS
    layout: BatchLayout | None = None
    refusal_width: int | None = None

    def _call(self, batch: Tensor) -> Tensor:
        try:
            output = self.mechanism(batch.to(self.device))
        except REFUSALS:
            if self.refusal_width is None:
                raise
            return torch.full((len(batch), self.refusal_width), torch.nan)
        if not hasattr(output, "shape"):
            raise InputError(
                f"The mechanism returned a {type(output).__name__}: return a tensor or an array."
            )
        values = as_tensor(output, "The mechanism's output")
        values = values.dequantize() if values.is_quantized else values
        problem = f"The mechanism gave the shape {[*values.shape]} for {len(batch)} inputs: return one row for each."
        require((values.ndim and len(values) == len(batch) and values.numel(), problem))
        # A copy of the user's own buffer, which it may fill again. It is widened on the CPU, as MPS has no float64.
        return widened(values.to("cpu", copy=True)).reshape(len(batch), -1)

    def _alone(self, value: Tensor, layout: BatchLayout) -> Tensor:
        batch = value.new_zeros(layout.size, *value.shape)
        batch[layout.row] = value
        outputs = self._call(batch)
        return outputs[layout.row] if layout.twin is None else outputs[layout.row] - outputs[layout.twin]

    def batches(self, value: Tensor, count: int) -> Iterator[Tensor]:
        """Yield `count` outputs for an input, in parts of shape (rows, width)."""
        rows = max(1, min(self.rows, _VALUES_IN_A_BATCH // value.numel()))
        for first in range(0, count, rows):
            size = min(rows, count - first)
            if self.layout:
                yield torch.stack([self._alone(value, self.layout) for _ in range(size)])
            else:
                yield self._call(value.expand(size, *value.shape).clone())

    def draw(self, value: Tensor, count: int) -> Tensor:
        """Return `count` outputs for one input, shape (count, width)."""
        return torch.cat(list(self.batches(value, count)))
