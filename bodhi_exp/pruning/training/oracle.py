"""The oracle: how much of each training image can go before its answer changes."""

from collections.abc import Sequence
from dataclasses import dataclass

from torch import Tensor

from bodhi_exp.data.vqa.base import Question
from bodhi_exp.pruning.base import kept_count
from bodhi_exp.pruning.selection import top
from bodhi_exp.vlm.answers import Answerer
from bodhi_exp.vlm.scoring import SCORES, exact_match
from bodhi_exp.vlm.sequences import Prompt


@dataclass(frozen=True)
class AnsweredQuestion:
    """A question, its unpruned prompt and answer, and the teacher's utility of each token."""

    question: Question
    prompt: Prompt
    answer: str
    utility: Tensor

    def pruned(self, ratio: float, floor: int) -> Prompt:
        """Return the prompt without the least useful `ratio` of its tokens, keeping at least `floor`."""
        kept = top(self.utility, kept_count(ratio, len(self.utility), floor))
        return Prompt(self.prompt.visual.keep(kept), self.prompt.question)

    def holds(self, answer: str) -> bool:
        """Tell whether an answer scores as well as the unpruned one or, if that was wrong, equals it."""
        score, expected = SCORES[self.question.score], self.question.answers
        unpruned = score(self.answer, expected)
        return score(answer, expected) >= unpruned if unpruned else bool(exact_match(answer, [self.answer]))


def oracle_ratios(
    trials: Sequence[AnsweredQuestion], answerer: Answerer, ratios: Sequence[float], floor: int
) -> list[float]:
    """Return the highest of the ratios at which each answer holds, or 0 if it holds at none."""
    found: dict[int, float] = {}
    for ratio in sorted(ratios, reverse=True):
        pending = [index for index in range(len(trials)) if index not in found]
        answers = answerer([trials[index].pruned(ratio, floor) for index in pending])
        found |= {
            i: ratio for i, answer in zip(pending, answers, strict=True) if trials[i].holds(answer.text)
        }
    return [found.get(index, 0.0) for index in range(len(trials))]
