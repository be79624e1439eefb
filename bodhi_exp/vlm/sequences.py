"""Decoder inputs: visual tokens and text, packed into padded batches."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor
from torch.nn import functional
from torch.nn.utils.rnn import pad_sequence

from bodhi_exp.backbones.encoder import EncodedImage
from bodhi_exp.core.geometry import Grid

IGNORED = -100


@dataclass(frozen=True)
class VisualPrefix:
    """The visual tokens that the decoder receives of one image, with their positions.

    Args:
        tokens: The visual tokens that remain, shape (kept, width).
        positions: Each token's place in raster order, shape (kept,). Those before the grid are negative.
        span: The number of places. Without a `layout` in the model, the later text starts at this offset.
        grid: How the places divide the image. Without it they are numbered as text is.
    """

    tokens: Tensor
    positions: Tensor
    span: int
    grid: Grid | None = None

    @classmethod
    def of_cells(cls, image: EncodedImage) -> VisualPrefix:
        """Return the prefix of an image's whole grid, without any overview."""
        return replace(cls.of(image.tokens), grid=image.grid)

    @classmethod
    def of(cls, tokens: Tensor) -> VisualPrefix:
        """Return the prefix of consecutively numbered tokens."""
        return cls(tokens, torch.arange(len(tokens)), len(tokens))

    def keep(self, indices: Tensor) -> VisualPrefix:
        """Return only the tokens at `indices`, each still at its position."""
        return replace(self, tokens=self.tokens[indices], positions=self.positions[indices])


@dataclass(frozen=True)
class Thinning:
    """A schedule for dropping visual tokens between the decoder's layers.

    Args:
        layers: The layers whose attention ranks the tokens, counted from 0. Each makes one drop.
        share: Of the tokens that reach a drop, this share is kept.
        after: Whether a layer still gets all the tokens that it ranks.
        renumbers: Whether the remaining tokens get consecutive positions.
    """

    layers: tuple[int, ...]
    share: float
    after: bool
    renumbers: bool

    def within(self, layers: range) -> list[int]:
        """Return those of the ranking layers that lie in a range."""
        return [index for index in self.layers if index in layers]

    def mean_share(self, depth: int) -> float:
        """Return the share of the visual tokens that a layer gets, averaged over `depth` layers."""
        drops = (sum(index + self.after <= layer for index in self.layers) for layer in range(depth))
        return sum(self.share**count for count in drops) / depth


@dataclass(frozen=True)
class Prompt:
    """One question about one, possibly pruned, image."""

    visual: VisualPrefix
    question: str
    thinning: Thinning | None = None


@dataclass(frozen=True)
class Segment:
    """Consecutive positions of one decoder input, without padding.

    Args:
        embeddings: Shape (length, width).
        positions: Position ids, shape (length,), or (length, axes) for a model with several axes.
        is_visual: Shape (length,).
        labels: The token at each place if it belongs to the answer, else IGNORED; shape (length,).
    """

    embeddings: Tensor
    positions: Tensor
    is_visual: Tensor
    labels: Tensor

    @classmethod
    def of(
        cls, embeddings: Tensor, positions: Tensor, *, visual: bool = False, labels: Tensor | None = None
    ) -> Segment:
        """Return a segment that is all text, or with `visual` all image."""
        device = embeddings.device
        labels = torch.full((len(embeddings),), IGNORED) if labels is None else labels
        is_visual = torch.full((len(embeddings),), visual, device=device)
        return cls(embeddings, positions.to(device), is_visual, labels.to(device))

    def __getitem__(self, places: Tensor | slice) -> Segment:
        return Segment(
            self.embeddings[places], self.positions[places], self.is_visual[places], self.labels[places]
        )

    def __add__(self, other: Segment) -> Segment:
        return Segment(
            torch.cat([self.embeddings, other.embeddings]),
            torch.cat([self.positions, other.positions]),
            torch.cat([self.is_visual, other.is_visual]),
            torch.cat([self.labels, other.labels]),
        )


def axes_first(positions: Tensor) -> Tensor:
    """Return position ids of shape (batch, length) or (batch, length, axes) as transformers takes them."""
    return positions.movedim(2, 0) if positions.ndim == 3 else positions


def padded_to(width: int, embeddings: Tensor) -> Tensor:
    """Pad text embeddings with zero channels up to `width`, for a model whose visual tokens are wider."""
    return functional.pad(embeddings, (0, width - embeddings.shape[-1]))


def _pad(rows: list[Tensor], value: int = 0) -> Tensor:
    return pad_sequence(rows, batch_first=True, padding_value=value)


@dataclass(frozen=True)
class Batch:
    """Decoder inputs padded on the right: every tensor has shape (batch, length, ...).

    Args:
        thinning: The drops that the decoder makes.
        origins: After a drop, the position id with which each place came into the decoder.
    """

    embeddings: Tensor
    attention_mask: Tensor
    position_ids: Tensor
    is_visual: Tensor
    labels: Tensor
    thinning: Thinning | None = None
    origins: Tensor | None = None

    @classmethod
    def of(cls, segments: Sequence[Segment], thinning: Thinning | None = None) -> Batch:
        """Pad segments to one length."""
        return cls(
            _pad([segment.embeddings for segment in segments]),
            _pad([torch.ones_like(segment.labels) for segment in segments]),
            _pad([segment.positions for segment in segments]),
            _pad([segment.is_visual for segment in segments]),
            _pad([segment.labels for segment in segments], IGNORED),
            thinning,
        )

    def keep(self, marked: Tensor) -> Batch:
        """Return only the places that `marked`, shape (batch, length), selects, padded anew."""

        def kept(values: Tensor, padding: int = 0) -> Tensor:
            return _pad(list(values[marked].split(marked.sum(dim=1).tolist())), padding)

        return Batch(
            kept(self.embeddings),
            kept(self.attention_mask),
            kept(self.position_ids),
            kept(self.is_visual),
            kept(self.labels, IGNORED),
            self.thinning,
            kept(self.position_ids if self.origins is None else self.origins),
        )

    def unpadded(self) -> Tensor:
        """Return the values at all real positions, row after row, shape (positions, width)."""
        return self.embeddings[self.attention_mask.bool()]

    def refilled(self, values: Tensor) -> Batch:
        """Return the batch with new values, shaped as `unpadded` gives them, at its real positions."""
        padded = values.new_zeros(*self.attention_mask.shape, values.shape[1])
        padded = padded.index_put((self.attention_mask.bool(),), values)
        return replace(self, embeddings=padded)

    def inputs(self) -> dict[str, Tensor | bool]:
        """Return the keyword arguments for a transformers decoder."""
        return {
            "inputs_embeds": self.embeddings,
            # Without a mask, transformers would read the gaps in the positions as packed sequences.
            "attention_mask": self.attention_mask,
            "position_ids": axes_first(self.position_ids),
            "use_cache": False,
        }
