"""Assembling a prompt: from its text to token ids, and from those and an image's tokens to the decoder's input."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from bodhi_exp.vlm.layout import VISUAL, TokenLayout
from bodhi_exp.vlm.sequences import IGNORED, Segment, VisualPrefix, padded_to


def chat_prompt(processor: Any, request: str) -> str:
    """Return the prompt that a model's own chat template makes of one image and a request."""
    content = [{"type": "image"}, {"type": "text", "text": request}]
    text: str = processor.apply_chat_template(
        [{"role": "user", "content": content}], add_generation_prompt=True
    )
    return text


@dataclass(frozen=True)
class PromptTokenizer:
    """A model's tokenizer, for prompts in which the one token `image_token` stands for the whole image."""

    tokenizer: Any
    image_token: int

    @cached_property
    def _control_tokens(self) -> list[str]:
        return [token for token in self.tokenizer.added_tokens_encoder if len(token.strip()) > 1]

    def escaped(self, text: str) -> str:
        """Break up control tokens, so that "<image>" in a question is only text."""
        for token in self._control_tokens:
            text = text.replace(token, f"{token[0]} {token[1:]}")
        return text

    def around_image(self, prompt: str) -> tuple[list[int], list[int]]:
        """Return a prompt's token ids before and after its image token."""
        ids = self.tokenizer(prompt).input_ids
        slot = ids.index(self.image_token)
        return ids[:slot], ids[slot + 1 :]

    def answered(self, prompt: str, answer: str) -> list[int]:
        """Return the token ids after the image, of a prompt that goes on with its answer."""
        gap = "" if prompt[-1].isspace() else " "
        return self.around_image(f"{prompt}{gap}{self.escaped(answer)}".rstrip())[1]


@dataclass(frozen=True)
class PromptEmbedder:
    """Makes the decoder's input of a prompt's token ids and an image's tokens.

    Args:
        embed: From token ids to their embeddings, shape (tokens, hidden size).
        width: A visual token's channels. Narrower embeddings are padded to it.
        axes: How many parts a position has.
    """

    embed: Callable[[Sequence[int]], Tensor]
    width: int
    axes: int

    def _on_axes(self, positions: Tensor) -> Tensor:
        """Repeat plain positions on every axis, for a model whose positions have several."""
        if positions.ndim == 1 and self.axes > 1:
            return positions[:, None].expand(-1, self.axes)
        return positions

    def _text(self, ids: Sequence[int], positions: Tensor, labels: Tensor | None = None) -> Segment:
        return Segment.of(padded_to(self.width, self.embed(ids)), self._on_axes(positions), labels=labels)

    def opening(self, before: Sequence[int], visual: VisualPrefix, layout: TokenLayout | None) -> Segment:
        """Return the input up to the end of the image, whose tokens follow the ids `before`."""
        start = len(before)
        text = self._text(before, torch.arange(start))
        tokens = visual.tokens.to(text.embeddings)
        if layout is None:
            return text + Segment.of(tokens, self._on_axes(start + visual.positions), visual=True)
        rows, marks, positions = layout.rows(visual.positions), layout.ids != VISUAL, start + layout.offsets
        kept = rows >= 0
        image = Segment.of(tokens[rows[kept]], positions[kept], visual=True)
        image += self._text(layout.ids[marks].tolist(), positions[marks])
        return text + image[torch.cat([kept.nonzero(), marks.nonzero()])[:, 0].argsort()]

    def closing(self, question: Sequence[int], answer: Sequence[int], start: int) -> Segment:
        """Return the input after the image, from the position `start`. The answer's ids are its labels."""
        labels = torch.tensor([IGNORED] * len(question) + list(answer))
        return self._text([*question, *answer], start + torch.arange(len(labels)), labels)
