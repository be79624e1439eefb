"""Scores for visual question answering (VQA): soft accuracy, exact match and word recall."""

from __future__ import annotations

import re
from collections.abc import Callable, Sequence
from functools import lru_cache

from bodhi_exp.core.errors import InputError
from bodhi_exp.data.vqa.stems import stem_of

_PUNCTUATION = ';/[]"{}()=+\\_-><@`,?!'
_THOUSANDS = re.compile(r"\d,\d")
_FULL_STOP = re.compile(r"\.(?!\d)")
_ARTICLES = frozenset({"a", "an", "the"})
_NUMBER_WORDS = "zero one two three four five six seven eight nine ten"
_NUMBERS = {word: str(n) for n, word in enumerate(_NUMBER_WORDS.split())} | {"none": "0"}
# Spellings that are words without their apostrophe ("its", "well", "were") are left out.
_CONTRACTIONS = """
    ain't aren't can't could've couldn't couldn't've didn't doesn't don't hadn't hadn't've hasn't
    haven't he'd he'd've he's how'd how'll how's isn't it'd it'd've it'll ma'am mightn't mightn't've
    might've mustn't must've needn't not've o'clock oughtn't shan't she'd've should've shouldn't
    shouldn't've somebody'd've somebody'll somebody's someone'd someone'd've someone'll someone's
    something'd something'd've something'll that's there'd there'd've there're there's they'd
    they'd've they'll they're they've 'twas wasn't we'd've we've weren't what'll what're what's
    what've when's where'd where's where've who'd who'd've who'll who's who've why'll why're why's
    won't would've wouldn't wouldn't've y'all y'all'll y'all'd've you'd you'd've you'll you're you've
"""
_RESPELLED = {
    word[:at] + word[at + 1 :]: word
    for word in _CONTRACTIONS.split()
    for at, letter in enumerate(word)
    if letter == "'"
}
_AGREEMENT = 3


@lru_cache(maxsize=65536)
def normalise_answer(answer: str) -> str:
    """Return an answer as the VQA benchmark compares it.

    Case, punctuation and articles go, and small numbers become digits. An answer that consists
    of nothing else, such as "A" or "+", is kept, so that it does not equal an empty one.
    """
    raw = " ".join(answer.lower().split())
    text = raw
    for mark in _PUNCTUATION:
        separates = f"{mark} " in raw or f" {mark}" in raw or _THOUSANDS.search(raw)
        text = text.replace(mark, "" if separates else " ")
    words = [_NUMBERS.get(word, word) for word in _FULL_STOP.sub("", text).split()]
    content = [_RESPELLED.get(word, word) for word in words if word not in _ARTICLES]
    return " ".join(content or words) or raw.rstrip(".")


def _agreement(prediction: str, answers: Sequence[str]) -> list[bool]:
    """Tell which answers agree. A prediction that someone wrote stands for that answer's stem too."""
    predicted = normalise_answer(prediction)
    stems = [normalise_answer(stem_of(answer)) for answer in answers]
    meant = {predicted, *(s for s, a in zip(stems, answers, strict=True) if normalise_answer(a) == predicted)}
    return [stem in meant for stem in stems]


def vqa_accuracy(prediction: str, answers: Sequence[str]) -> float:
    """Return the VQA benchmark's soft accuracy of one prediction.

    It is min(1, agreeing answers / 3), averaged over the ways to leave one answer out: with ten
    answers, 0, 0.3, 0.6, 0.9 or 1. Fewer than four answers could never give 1, so a match with
    any of them does. Both sides are always normalised, whereas the official script skips that
    when all the answers agree, so it can reject a prediction that counts here.
    """
    if not isinstance(prediction, str):
        raise InputError(f"prediction={prediction!r} is not text: give a string, such as 'yes'.")
    if isinstance(answers, str) or not len(answers) or not all(isinstance(a, str) for a in answers):
        raise InputError(f"answers={answers!r} is not a list of answers: give strings, such as ['yes'] * 10.")
    if len(answers) <= _AGREEMENT:
        return exact_match(prediction, answers)
    agrees = _agreement(prediction, answers)
    votes = sum(min(_AGREEMENT, sum(agrees) - left_out) for left_out in agrees)
    return votes / (_AGREEMENT * len(answers))


def exact_match(prediction: str, answers: Sequence[str]) -> float:
    """Return 1 if the prediction is one of the answers, else 0."""
    return float(any(_agreement(prediction, answers)))


def word_recall(prediction: str, answers: Sequence[str]) -> float:
    """Return the share of an answer's words that the prediction holds, for the best answer."""
    predicted = set(normalise_answer(prediction).split())
    expected = [set(normalise_answer(answer).split()) for answer in answers]
    return max((len(words & predicted) / len(words) for words in expected if words), default=0.0)


SCORES: dict[str, Callable[[str, Sequence[str]], float]] = {
    "soft": vqa_accuracy,
    "exact": exact_match,
    "recall": word_recall,
}
