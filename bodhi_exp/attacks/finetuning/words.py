"""A question and its answer as the decoder's tokens, and what can be guessed of them with nothing but public ones."""

import string
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import takewhile

import torch
from torch import Tensor

from bodhi_exp.vlm.base import Vlm
from bodhi_exp.vlm.sequences import IGNORED, Prompt, VisualPrefix

# About this many of a vocabulary's first tokens are bytes, which are not ordered by frequency.
_FLAT_RANKS = 300
_IN_PLACE, _ANYWHERE = 0.7, 0.5  # how far a prior trusts the public tokens at one position, and then at any


@dataclass(frozen=True)
class Wording:
    """The tokens that follow the image in one training example: the template, the question and the answer.

    Args:
        ids: Shape (length,).
        question, answer: Where the user's tokens lie. The rest is the prompt's template.
        is_word: True for those of them that are more than spaces or punctuation, shape (length,).
    """

    ids: Tensor
    question: slice
    answer: slice
    is_word: Tensor

    @property
    def words(self) -> Tensor:
        """The user's tokens without spaces and punctuation. Only these are scored."""
        return self.ids[self.is_word]


def _shared_start(first: Sequence[int], second: Sequence[int]) -> int:
    return len(list(takewhile(lambda pair: pair[0] == pair[1], zip(first, second, strict=False))))


@dataclass(frozen=True)
class Vocabulary:
    """A VLM's tokens, and how its prompt arranges them."""

    vlm: Vlm

    @cached_property
    def embeddings(self) -> Tensor:
        """The decoder's embedding of every token, shape (tokens, width), on the CPU."""
        table: Tensor = self.vlm.model.get_input_embeddings().weight
        return table.detach().float().cpu()

    @property
    def no_image(self) -> VisualPrefix:
        """An image of no tokens, for building a prompt of text alone."""
        return VisualPrefix.of(torch.empty(0, self.vlm.width_at(0)))

    @cached_property
    def frequencies(self) -> Tensor:
        """A rough probability for each token: tokenizers number the common ones first (Zipf's law)."""
        weights = 1 / (_FLAT_RANKS + torch.arange(len(self.embeddings)))
        return weights / weights.sum()

    def text(self, ids: Tensor) -> str:
        """Return tokens as text, without the control tokens."""
        text: str = self.vlm.processor.tokenizer.decode(ids.tolist(), skip_special_tokens=True)
        return text.strip()

    def is_word(self, token: int) -> bool:
        """Tell whether a token is more than spaces or punctuation."""
        return bool(self.text(torch.tensor([token])).strip(string.punctuation + string.whitespace))

    def _asked(self, question: str) -> list[int]:
        ids: list[int] = self.vlm.processor.tokenizer(self.vlm.prompt_text(question)).input_ids
        return ids[ids.index(self.vlm.config.image_token_id) + 1 :]

    @cached_property
    def template(self) -> tuple[list[int], list[int]]:
        """The prompt's tokens from the image to the question, and from the question to the answer."""
        one, other = self._asked("x"), self._asked("7")
        return one[: _shared_start(one, other)], one[len(one) - _shared_start(one[::-1], other[::-1]) :]

    @cached_property
    def ending(self) -> list[int]:
        """The tokens that close every answer."""
        one, other = (self.wording("x", answer).ids.tolist() for answer in ("x", "7"))
        ids: list[int] = one[len(one) - _shared_start(one[::-1], other[::-1]) :]
        return ids

    @torch.no_grad()
    def wording(self, question: str, answer: str) -> Wording:
        """Return the tokens of a training example, as a client makes them."""
        asked, (before, after) = self._asked(question), self.template
        no_image = Prompt(self.no_image, question)
        labels = self.vlm.batch([no_image], [self.vlm.styled(answer)]).labels[0].cpu()
        ids = torch.cat([torch.tensor(asked), labels[labels != IGNORED]])
        end = len(asked) - _shared_start(asked[::-1], after[::-1])
        parts = slice(_shared_start(asked, before), end), slice(len(asked), len(ids) - 1)
        is_word = torch.zeros(len(ids), dtype=torch.bool)
        for part in parts:
            is_word[part] = torch.tensor(list(map(self.is_word, ids[part].tolist())), dtype=torch.bool)
        return Wording(ids, *parts, is_word)


class Prior:
    """How likely each token is before anything but a text's length has been seen.

    Attributes:
        anywhere: Each token's probability in a question or an answer, shape (tokens,).
    """

    def __init__(self, vocabulary: Vocabulary, public: Sequence[Wording]) -> None:
        self._public, usual = public, vocabulary.frequencies
        own = torch.cat([one.ids[part] for one in public for part in (one.question, one.answer)])
        seen = torch.bincount(own, minlength=len(usual)) / max(1, len(own))
        self.anywhere = _ANYWHERE * seen + (1 - _ANYWHERE) * usual

    def at_length(self, length: int) -> Tensor:
        """Return the log-probability of each token at each position, shape (length, tokens).

        Every public example votes, with its question cut or left open to fit. Those of a similar length count most.
        """
        votes, total = torch.zeros(length, len(self.anywhere)), 0.0
        for one in self._public:
            weight, tail = (1 + abs(len(one.ids) - length)) ** -2, one.ids[one.question.stop :][-length:]
            head = one.ids[: min(one.question.stop, length - len(tail))]
            votes[torch.arange(len(head)), head] += weight
            votes[torch.arange(length - len(tail), length), tail] += weight
            total += weight
        votes *= _IN_PLACE / total
        return (votes + (1 - votes.sum(dim=1, keepdim=True)) * self.anywhere).log()
