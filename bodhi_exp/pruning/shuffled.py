"""The control for a policy that reads the question: the same policy, shown another image's question."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Self

import torch

from bodhi_exp.core.streams import stream
from bodhi_exp.data.vqa.base import Question, by_image
from bodhi_exp.pruning.base import Policy, Selection, View
from bodhi_exp.pruning.dtp import Trained

LABEL = "shuffled question"

Swaps = Mapping[tuple[str, str], str]


def other_questions(questions: Sequence[Question], seed: int) -> Swaps:
    """Draw for each (image origin, question) a question that is asked only of other images.

    The result is empty if some image has no such question.
    """
    words = [" ".join(question.text.casefold().split()) for question in questions]
    pool = sorted(zip(words, (question.text for question in questions), strict=True))
    distinct, swaps = len(set(words)), {}
    for asked in by_image(questions):
        own = {" ".join(question.text.casefold().split()) for question in asked}
        if len(own) == distinct:
            return {}
        for question in asked:
            random = stream(seed, LABEL, question.key)
            plain, text = pool[random.integers(len(pool))]
            while plain in own:
                plain, text = pool[random.integers(len(pool))]
            swaps[question.origin, question.text] = text
    return swaps


@dataclass(frozen=True, kw_only=True)
class ShuffledQuestion(Policy):
    """A control that shows `policy` another image's question, while the model is asked the true one.

    It keeps as many tokens as `policy` does for the true question.
    """

    policy: Policy
    swaps: Swaps

    @classmethod
    def of(cls, policy: Policy, swaps: Swaps) -> Self:
        """Return the control for a policy, with that policy's `stage` and `keep_positions`."""
        return cls(policy=policy, swaps=swaps, stage=policy.stage, keep_positions=policy.keep_positions)

    @property
    def label(self) -> str:
        return LABEL

    def keeping(self, share: float) -> Self:
        return replace(self, policy=self.policy.keeping(share))

    def select(self, view: View) -> Selection:
        count, other = len(self.policy.select(view).kept), self._other(view)
        if isinstance(self.policy, Trained):
            return self.policy.select(other, count)
        selection = self.policy.select(other)
        if len(selection.kept) == count:
            return selection
        return self.policy.keeping(count / len(view.encoded.tokens)).select(other)

    def changes(self, view: View) -> bool:
        """Tell whether the other question changes the policy's choice, and so whether it reads questions."""
        return not torch.equal(self.policy.select(view).kept, self.policy.select(self._other(view)).kept)

    def _other(self, view: View) -> View:
        return replace(view, question=self.swaps[view.picture.origin, view.question])
