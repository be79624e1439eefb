"""Checking a data set's questions against a model, before its weights load."""

from collections.abc import Iterable

from bodhi_exp.core.errors import InputError
from bodhi_exp.data.vqa.base import Question
from bodhi_exp.vlm.base import Vlm

_TOKENS_PER_BYTE = 3  # at most: control tokens are broken up, and a tokenizer may expand a character


def check_questions(vlm: Vlm, questions: Iterable[Question]) -> None:
    """Raise if a question is too long for the model, so that a run fails before its work starts."""
    limit, ids = vlm.max_question_tokens, {question.text: question.id for question in questions}
    room = limit - vlm.question_tokens("")
    # Tokenising all of a large data set would take minutes.
    doubtful = (text for text in ids if _TOKENS_PER_BYTE * len(text.encode(errors="replace")) > room)
    if over := {text: count for text in doubtful if (count := vlm.question_tokens(text)) > limit}:
        longest = max(over, key=over.__getitem__)
        problem = f"Question {ids[longest]}, '{longest[:40]}...', makes {over[longest]} tokens"
        others = f" {len(over) - 1:,} more are over it too." if len(over) > 1 else ""
        advice = "shorten it or raise vlm.max_question_tokens"
        raise InputError(f"{problem}, over the limit of {limit}: {advice}.{others}")
