"""A client's message, whose bytes are counted, recorded and given to attackers."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from bodhi_exp.client.rounding import pack_bits, unpack_bits
from bodhi_exp.core.geometry import Grid
from bodhi_exp.core.tensorfile import Tensors
from bodhi_exp.vlm.sequences import IGNORED, Batch, Segment


@dataclass(frozen=True)
class Message:
    """What leaves the device, as named tensors.

    Always: `values`, with a row for each token or position, and after a rounding each row's step, `scales`.

    With an image's tokens: `mask`, a bit for each cell, if some are dropped and the others keep their places;
    and `grid`, if the decoder needs the rows and columns to place them.

    With activations at a cut: `lengths`, `positions`, `is_visual` and, for a server that has the head,
    `labels`. Any other server that may drop tokens gets `answered`, the length of each answer, to find the
    end of the prompt.
    """

    parts: Tensors

    @classmethod
    def of_tokens(cls, parts: Tensors, mask: Tensor | None, grid: Grid | None = None) -> "Message":
        """Return the message for one image's packed tokens. `mask`, shape (cells,), marks the kept cells."""
        parts = parts if grid is None else parts | {"grid": torch.tensor(grid, dtype=torch.int16)}
        return cls(parts if mask is None or mask.all() else parts | {"mask": pack_bits(mask, 1)})

    @classmethod
    def at_cut(cls, parts: Tensors, batch: Batch, *, labels: bool) -> "Message":
        """Return the message for a batch's packed activations at a cut, with the batch's layout."""
        real = batch.attention_mask.bool()
        layout = {
            "lengths": real.sum(dim=1).int(),
            "positions": batch.position_ids[real].int(),
            "is_visual": batch.is_visual[real],
        }
        if labels:
            layout["labels"] = batch.labels[real].int()
        elif batch.thinning:
            layout["answered"] = (batch.labels != IGNORED).sum(dim=1).int()
        return cls(parts | layout)

    @property
    def nbytes(self) -> int:
        """The size of the packed values and of all side information. Names and shapes are not counted."""
        return sum(part.nbytes for part in self.parts.values())

    def kept(self, tokens: int) -> Tensor | None:
        """Return the indices of the kept cells among `tokens` cells, or None if no mask was sent."""
        return unpack_bits(self.parts["mask"], 1, tokens).nonzero()[:, 0] if "mask" in self.parts else None

    def segments(self, values: Tensor) -> list[Segment]:
        """Divide a cut's values, shape (positions, width), into examples. Gradients reach `values`."""
        parts: Mapping[str, Tensor] = self.parts
        labels = parts.get("labels", torch.full_like(parts["is_visual"], IGNORED, dtype=torch.int))
        if "answered" in parts:
            for end, count in zip(parts["lengths"].cumsum(dim=0), parts["answered"], strict=True):
                labels[end - count : end] = 0  # it marks the answer, whose tokens are not sent
        fields = values, parts["positions"].long(), parts["is_visual"], labels.long()
        rows = (field.to(values.device).split(parts["lengths"].tolist()) for field in fields)
        return [Segment(*row) for row in zip(*rows, strict=True)]

    def as_reply(self, values: Tensor, sent: Batch) -> Batch:
        """Rebuild a batch from the server's reply to `sent`, less any visual tokens that it dropped."""
        if "lengths" not in self.parts:
            return sent.refilled(values)
        labels = (own[real] for own, real in zip(sent.labels, sent.attention_mask.bool(), strict=True))
        pairs = zip(self.segments(values), labels, strict=True)
        return Batch.of(
            [replace(part, labels=own[-len(part.labels) :]) for part, own in pairs], sent.thinning
        )
