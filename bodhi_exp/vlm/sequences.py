"""Decoder inputs: visual tokens and text, packed into padded batches."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

IGNORED = -100


@dataclass(frozen=True)
class VisualPrefix:
    """All that the decoder receives of an image.

    Args:
        tokens: The visual tokens that remain, shape (kept, width).
        positions: Each token's offset within the image's slot in the prompt, shape (kept,).
        span: The length of that slot: the text after the image starts at this offset.
    """

    tokens: Tensor
    positions: Tensor
    span: int

    @classmethod
    def of(cls, tokens: Tensor) -> VisualPrefix:
        """Return the prefix of consecutively numbered tokens."""
        return cls(tokens, torch.arange(len(tokens)), len(tokens))

    def keep(self, indices: Tensor) -> VisualPrefix:
        """Remove all other tokens, and leave these at their positions."""
        return replace(self, tokens=self.tokens[indices], positions=self.positions[indices])

    @property
    def nbytes(self) -> int:
        """The payload: the tokens, and one bit per position if some are empty."""
        bitmap = (self.span + 7) // 8 if len(self.tokens) < self.span else 0
        return self.tokens.numel() * self.tokens.element_size() + bitmap


@dataclass(frozen=True)
class Prompt:
    """One question about one, possibly pruned, image."""

    visual: VisualPrefix
    question: str


@dataclass(frozen=True)
class Segment:
    """A stretch of one decoder input.

    Args:
        embeddings: Shape (length, width).
        positions: Position ids, shape (length,).
        is_visual: Shape (length,).
        labels: The token at each place if it belongs to the answer, else IGNORED; shape (length,).
    """

    embeddings: Tensor
    positions: Tensor
    is_visual: Tensor
    labels: Tensor

    @classmethod
    def of(
        cls,
        embeddings: Tensor,
        positions: Tensor,
        *,
        visual: bool = False,
        labels: Tensor | None = None,
    ) -> Segment:
        """Return a stretch that is all text or all image."""
        positions = positions.to(embeddings.device)
        return cls(
            embeddings,
            positions,
            torch.full_like(positions, visual, dtype=torch.bool),
            torch.full_like(positions, IGNORED) if labels is None else labels,
        )

    def __add__(self, other: Segment) -> Segment:
        return Segment(
            torch.cat([self.embeddings, other.embeddings]),
            torch.cat([self.positions, other.positions]),
            torch.cat([self.is_visual, other.is_visual]),
            torch.cat([self.labels, other.labels]),
        )


@dataclass(frozen=True)
class Batch:
    """Segments padded on the right: every field is (batch, length, ...)."""

    embeddings: Tensor
    attention_mask: Tensor
    position_ids: Tensor
    is_visual: Tensor
    labels: Tensor

    @classmethod
    def of(cls, segments: Sequence[Segment]) -> Batch:
        """Pad segments to one length."""

        def pad(rows: list[Tensor], value: int = 0) -> Tensor:
            return pad_sequence(rows, batch_first=True, padding_value=value)

        return cls(
            pad([segment.embeddings for segment in segments]),
            pad([torch.ones_like(segment.positions) for segment in segments]),
            pad([segment.positions for segment in segments]),
            pad([segment.is_visual for segment in segments]),
            pad([segment.labels for segment in segments], IGNORED),
        )

    def unpadded(self) -> Tensor:
        """Return the values at all real positions, row after row, shape (positions, width)."""
        return self.embeddings[self.attention_mask.bool()]

    def refilled(self, values: Tensor) -> Batch:
        """Return the batch with other values at those positions."""
        padded = values.new_zeros(self.embeddings.shape).index_put((self.attention_mask.bool(),), values)
        return replace(self, embeddings=padded)

    def inputs(self) -> dict[str, Tensor | bool]:
        """Return the keyword arguments for a transformers decoder."""
        return {
            "inputs_embeds": self.embeddings,
            # Without a mask, transformers would read the gaps in the positions as packed sequences.
            "attention_mask": self.attention_mask,
            "position_ids": self.position_ids,
            "use_cache": False,
        }
