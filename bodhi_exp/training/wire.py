"""A batch as it crosses a cut: without its padding."""

from dataclasses import replace

import torch
from torch import Tensor

from bodhi_exp.training.channel import Message
from bodhi_exp.vlm.sequences import IGNORED, Batch, Segment


def unpadded(batch: Batch) -> Tensor:
    """Return the values at all real positions, row after row, shape (positions, width)."""
    return batch.embeddings[batch.attention_mask.bool()]


def refilled(batch: Batch, values: Tensor) -> Batch:
    """The inverse of `unpadded`, for other values."""
    padded = values.new_zeros(batch.embeddings.shape).index_put((batch.attention_mask.bool(),), values)
    return replace(batch, embeddings=padded)


def to_message(batch: Batch, values: Tensor, *, labels: bool) -> Message:
    real = batch.attention_mask.bool()
    message = {
        "values": values,
        "lengths": real.sum(dim=1).int(),
        "positions": batch.position_ids[real].int(),
        "is_visual": batch.is_visual[real],
    }
    return message | ({"labels": batch.labels[real].int()} if labels else {})


def segments(message: Message, device: torch.device) -> list[Segment]:
    """Return a message's rows. Their gradients reach `message["values"]`."""
    labels = message.get("labels", torch.full_like(message["positions"], IGNORED))
    fields = message["values"], message["positions"].long(), message["is_visual"], labels.long()
    rows = (field.to(device).split(message["lengths"].tolist()) for field in fields)
    return [Segment(*row) for row in zip(*rows, strict=True)]
