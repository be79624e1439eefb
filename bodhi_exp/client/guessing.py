"""The question-only baseline: what can be guessed without any image."""

import re
from collections import Counter, defaultdict
from collections.abc import Sequence

from bodhi_exp.data.vqa.base import Question
from bodhi_exp.data.vqa.content import fold_of
from bodhi_exp.vlm.scoring import SCORES, normalise_answer

_FOLDS = 10


def _first_word(question: Question) -> str:
    return re.split(r"\W+", question.text.casefold())[0]


def first_word_guesses(questions: Sequence[Question]) -> list[str]:
    """Guess the answer that scores best on other images' questions with the same first word."""
    folds = [fold_of(question.content, _FOLDS) for question in questions]
    votes: dict[str | None, list[Counter[str]]] = defaultdict(lambda: [Counter() for _ in range(_FOLDS)])
    for question, fold in zip(questions, folds, strict=True):
        for answer in sorted(set(map(normalise_answer, question.answers))):
            earned = round(1000 * SCORES[question.score](answer, question.answers))
            for word in (_first_word(question), None):
                votes[word][fold][answer] += earned

    def best(word: str | None, fold: int) -> str:
        elsewhere = sum((counts for other, counts in enumerate(votes[word]) if other != fold), Counter[str]())
        return min(elsewhere, key=lambda answer: (-elsewhere[answer], answer), default="")

    cases = [(_first_word(question), fold) for question, fold in zip(questions, folds, strict=True)]
    guesses = {case: best(*case) or best(None, case[1]) for case in set(cases)}
    return [guesses[case] for case in cases]
