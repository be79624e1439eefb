"""Canaries: made-up questions with random answers, which a model can know only by having trained on them."""

import re
from collections.abc import Sequence
from string import ascii_letters

from bodhi_exp.core.streams import stream
from bodhi_exp.data.vqa.base import Question
from bodhi_exp.vlm.base import Vlm

_TOKENS = 10  # in an answer
_WHOLE_WORD = re.compile("[Ġ▁]([a-z]{4,})")  # byte-level BPE and SentencePiece mark a word's start so
_FEWEST_WORDS = 1000


def _pieces(vlm: Vlm) -> list[str]:
    """Return the words that are one token each or, for a tokenizer of bytes, the letters.

    Words are learned sooner than digits, since few of them recur in another canary.
    """
    found = (_WHOLE_WORD.fullmatch(token) for token in vlm.processor.tokenizer.get_vocab())
    words = sorted(f" {match[1]}" for match in found if match)
    return words if len(words) >= _FEWEST_WORDS else list(ascii_letters)


def draw_canaries(
    images: Sequence[Question], count: int, vlm: Vlm, seed: int, role: str
) -> tuple[list[Question], list[Question]]:
    """Return the canaries that are held out, and those to train on.

    All are drawn alike, and only then does a fair coin decide each one's side. So nothing but training can tell
    the sides apart.

    Args:
        images: A question about each image. The canaries take turns at them.
        role: Whose canaries these are. Each role has draws of its own.
    """
    if not count:
        return [], []
    rng, pieces = stream(seed, "canaries", role), _pieces(vlm)
    sides: tuple[list[Question], list[Question]] = [], []
    coins = stream(seed, "coins", role).integers(2, size=count)
    for number, record in enumerate(rng.choice(max(10_000, count), count, replace=False)):
        image, text = images[number % len(images)], f"What is the password of record {record}?"
        answer = "".join(pieces[index] for index in rng.integers(len(pieces), size=_TOKENS)).strip()
        sides[coins[number]].append(Question(f"canary-{record}", image.photo, text, (answer,)))
    return sides
