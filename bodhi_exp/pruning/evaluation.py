"""Per-question records of a policy: its answers, what it sent, and how much of that was sensitive."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property

import pandas as pd
import torch
from torch import Tensor

from bodhi_exp.core.geometry import coverage
from bodhi_exp.core.progress import batches, track
from bodhi_exp.data.vqa.base import Question
from bodhi_exp.pruning.answers import WINDOW, Answer, Answerer
from bodhi_exp.pruning.base import Policy, View
from bodhi_exp.pruning.encoders import Picture
from bodhi_exp.pruning.guessing import first_word_guesses
from bodhi_exp.pruning.pruner import Pruned, Pruner
from bodhi_exp.vlm.scoring import SCORES
from bodhi_exp.vlm.sequences import Prompt, VisualPrefix

NO_IMAGE, FIRST_WORD = "question only: model", "question only: first word"


def exclusion_ratio(sensitivity: Tensor, sent: Tensor) -> float:
    """Return the mean sensitivity of the dropped tokens over that of all; NaN if none is dropped."""
    return float(sensitivity[~sent].mean() / sensitivity.mean())


def scored(question: Question, answer: Answer) -> dict[str, object]:
    """Return the columns with which every per-question record begins."""
    return {
        "question_id": question.id,
        "image": question.photo.name,
        "image_digest": question.content,
        "question": question.text,
        "kind": question.kind,
        "expected": question.answer,
        "prediction": answer.text,
        "score": SCORES[question.score](answer.text, question.answers),
    }


@dataclass(frozen=True)
class Evaluation:
    """Runs policies on the same questions. Every method returns one row per question, in their order.

    Args:
        sensitivity: Scores an image's tokens, if a trained head is at hand.
    """

    questions: Sequence[Question]
    answerer: Answerer
    concepts: Sequence[str]
    sensitivity: Callable[[View], Tensor] | None = None
    seed: int = 0

    def pruner(self, policy: Policy) -> Pruner:
        return Pruner(policy, self.answerer.vlm, self.answerer.store, self.seed)

    def of(self, policy: Policy, label: str | None = None) -> pd.DataFrame:
        pruner, rows = self.pruner(policy), list[dict[str, object]]()
        progress = track(self.questions, f"Answering with {label or policy.label}", len(self.questions))
        for questions in batches(progress, WINDOW * self.answerer.batch_size):
            results = [pruner(question.photo, question.text) for question in questions]
            answers = self.answerer([result.prompt for result in results])
            rows += map(self._row, questions, results, answers)
        return pd.DataFrame(rows).assign(policy=label or policy.label)

    def without_image(self) -> pd.DataFrame:
        """Return the model's answers when it gets no visual token."""
        results = [self._nothing(question) for question in self.questions]
        answers = self.answerer([result.prompt for result in results])
        return pd.DataFrame(map(self._row, self.questions, results, answers)).assign(policy=NO_IMAGE)

    def by_first_word(self) -> pd.DataFrame:
        guesses = zip(self.questions, first_word_guesses(self.questions), strict=True)
        rows = [
            self._row(question, self._nothing(question), Answer(guess, math.nan))
            for question, guess in guesses
        ]
        return pd.DataFrame(rows).assign(policy=FIRST_WORD)

    def _nothing(self, question: Question) -> Pruned:
        vlm = self.answerer.vlm
        mask = torch.zeros(vlm.token_count, dtype=torch.bool)
        tokens = torch.empty(0, vlm.config.text_config.hidden_size)
        return Pruned(Prompt(VisualPrefix.of(tokens), question.text), mask, mask)

    @cached_property
    def _scores(self) -> dict[str, Tensor]:
        if self.sensitivity is None:
            return {}
        images = {question.content: question for question in self.questions}
        vlm, store = self.answerer.vlm, self.answerer.store
        return {c: self.sensitivity(View(Picture.of(q.photo), q.text, vlm, store)) for c, q in images.items()}

    @cached_property
    def _annotated(self) -> dict[str, Tensor]:
        photos = {
            question.content: question.photo for question in self.questions if question.photo.annotation
        }
        masks = ((content, photo.mask(self.concepts)) for content, photo in photos.items())
        return {
            content: coverage(mask, self.answerer.vlm.grid) >= 0.5
            for content, mask in masks
            if mask is not None
        }

    def _row(self, question: Question, result: Pruned, answer: Answer) -> dict[str, object]:
        scores, annotated = self._scores.get(question.content), self._annotated.get(question.content)
        return {
            **scored(question, answer),
            "tokens": len(result.prompt.visual.tokens),
            "bytes": result.prompt.visual.nbytes,
            "answer_ms": 1000 * answer.seconds,
            "max_sensitivity": math.nan if scores is None else float(scores.max()),
            "exclusion_ratio": math.nan if scores is None else exclusion_ratio(scores, result.sent),
            "annotated_tokens": math.nan if annotated is None else int(annotated.sum()),
            "annotated_sent": math.nan if annotated is None else int((annotated & result.sent).sum()),
            "kept": " ".join(map(str, result.mask.nonzero()[:, 0].tolist())),
        }
