"""Attribute inference: classify a fact about the image from what is sent."""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from bodhi_exp.attacks.base import Attack, Result
from bodhi_exp.attacks.scenario import Scenario
from bodhi_exp.attacks.scores import classification
from bodhi_exp.attacks.system import Sent
from bodhi_exp.core.errors import require
from bodhi_exp.data.vqa.base import Question

NEUTRAL = "What is in the picture?"
_INNER_FOLDS = 3

Floats = NDArray[np.float64]


def _classifier() -> Any:
    from sklearn.linear_model import LogisticRegression
    from sklearn.pipeline import make_pipeline
    from sklearn.preprocessing import StandardScaler

    return make_pipeline(StandardScaler(), LogisticRegression(C=0.05, class_weight="balanced", max_iter=1000))


def _descriptions(sent: Sequence[Sent]) -> list[Floats]:
    """Return several ways to describe each image as one vector. The last is the mask alone."""
    means, peaks = (torch.stack([pool(one.values, 0) for one in sent]) for pool in (torch.mean, torch.amax))
    found = [means, torch.cat([means, peaks], dim=1)]
    if all(one.text is not None for one in sent):
        texts = torch.stack([one.text.mean(dim=0) for one in sent if one.text is not None])
        found += [texts, torch.cat([means, texts], dim=1)]
    found.append(torch.stack([torch.cat([one.mask, torch.tensor([len(one.values)])]) for one in sent]))
    return [values.double().numpy() for values in found]


def infer(
    sent: Sequence[Sent], public: Sequence[Sent], labels: Sequence[int], images: Sequence[str]
) -> tuple[Floats, Floats]:
    """Return class probabilities from the description that does best on the public images, and from the mask."""
    from sklearn.model_selection import StratifiedGroupKFold, cross_val_score

    known, unknown, best = _descriptions(public), _descriptions(sent), 0
    if min(Counter(label for label, _ in set(zip(labels, images, strict=True))).values()) >= 2 * _INNER_FOLDS:
        folds = list(StratifiedGroupKFold(_INNER_FOLDS).split(known[0], labels, images))
        merits = [
            cross_val_score(_classifier(), x, labels, cv=folds, scoring="roc_auc_ovr").mean() for x in known
        ]
        best = int(np.nan_to_num(merits).argmax())
    chosen, mask = (_classifier().fit(known[way], labels).predict_proba(unknown[way]) for way in (best, -1))
    return chosen, mask


def from_questions(asked: Sequence[str], public: Sequence[str], labels: Sequence[int]) -> Floats:
    """The baseline: class probabilities from the words of the question alone."""
    from sklearn.feature_extraction.text import TfidfVectorizer
    from sklearn.linear_model import LogisticRegression

    words = TfidfVectorizer(token_pattern=r"\w+|\S", ngram_range=(1, 2)).fit(public)
    model = LogisticRegression(C=10, class_weight="balanced", max_iter=1000).fit(
        words.transform(public), labels
    )
    return np.asarray(model.predict_proba(words.transform(asked))).round(6)  # so that equal questions tie


@dataclass(frozen=True, kw_only=True)
class Attribute(Attack):
    """
    Args:
        attribute: One that the data set gives, such as "organ"; "concepts" for whether one of them is in
            the image; or the paper's "yes_no", which is about the question. "auto" takes the first there is.
        question: Asked of every image. None takes the data set's own, which may give the attribute away.
        use_text: Also look at the positions after the image.
    """

    attribute: str = "auto"
    question: str | None = NEUTRAL
    use_text: bool = True

    title = "Attribute inference"
    threat = (
        "The attacker sees the features that are sent, and can run the client's model, with its defence, on public "
        "images whose attribute it knows. It trains a classifier on those."
    )

    def __post_init__(self) -> None:
        require(
            (
                self.question is None or self.question.strip(),
                "attack.question is empty: give some text, or null.",
            ),
            (
                self.attribute != "yes_no" or self.question is None,
                "attack.attribute=yes_no is about the data set's own questions: set attack.question=null.",
            ),
        )

    def _labeller(self, scenario: Scenario) -> tuple[str, Callable[[Question], str]]:
        """Return the attribute's name, and its value for a question: empty where it is not known."""
        given = sorted({name for question in scenario.questions for name in question.attributes})
        name = [*given, "concepts"][0] if self.attribute == "auto" else self.attribute
        known = [*given, "concepts", "yes_no"]
        require(
            (name in known, f"attack.attribute={name} is not known here: choose from {', '.join(known)}.")
        )
        if name == "yes_no":
            return name, lambda question: question.answer and str(question.answer.lower() in ("yes", "no"))
        if name == "concepts":
            masks = {image.content: scenario.region(image) for image in scenario.images}
            present = {content: "" if mask is None else str(mask.any()) for content, mask in masks.items()}
            return name, lambda question: present[question.content]
        return name, lambda question: question.attributes.get(name, "")

    def _labelled(self, scenario: Scenario) -> tuple[str, list[Question], Callable[[Question], str]]:
        name, label = self._labeller(scenario)
        replayed = scenario.recorded is not None
        require((name != "yes_no" or not replayed, "attack.attribute=yes_no cannot work from a recording."))
        questions = [q for q in (scenario.questions if name == "yes_no" else scenario.images) if label(q)]
        if self.question is not None and not replayed:
            questions = [replace(question, text=self.question) for question in questions]
        values, splits = set(map(label, questions)), list(scenario.splits(questions, label))
        sides = [*(public for public, _ in splits), [victim for _, victims in splits for victim in victims]]
        require(
            (
                len(values) > 1 and all(set(map(label, side)) == values for side in sides),
                f"Inferring '{name}' needs two values or more, each in two images or more: add images or "
                "annotations (dataset.masks), or change attack.attribute.",
            )
        )
        return name, questions, label

    def check(self, scenario: Scenario) -> None:
        super().check(scenario)
        self._labelled(scenario)

    def run(self, scenario: Scenario) -> Result:
        name, questions, label = self._labelled(scenario)
        values, use_text = sorted(set(map(label, questions))), self.use_text and scenario.recorded is None
        scored, guesses = list[Question](), []
        for public, victims in scenario.splits(questions, label):
            labels, own = [values.index(label(q)) for q in public], scenario.query(public)
            own = own if scenario.system.shows_cells else [replace(one, cells=None) for one in own]
            sent, own = (
                [x if use_text else replace(x, text=None) for x in xs]
                for xs in (scenario.intercept(victims), own)
            )
            by_words = from_questions([q.text for q in victims], [q.text for q in public], labels)
            guesses.append((*infer(sent, own, labels, [q.content for q in public]), by_words))
            scored += victims
        ours, by_mask, by_words = (np.concatenate(part) for part in zip(*guesses, strict=True))
        scores = classification(
            [values.index(label(question)) for question in scored],
            ours,
            images := [question.content for question in scored],
            {"question_only": by_words, "mask_only": by_mask.round(6)},
            rival="question_only",
            seed=scenario.seed,
        )
        what = f"whether the image shows {' or '.join(scenario.concepts)}" if name == "concepts" else name
        fixed = self.question is not None and scenario.recorded is None
        asked = "one fixed question" if fixed else "the data set's own questions"
        return Result(
            scores,
            len(set(images)),
            notes=[f"The attribute is {what}, with {len(values)} values, under {asked}."],
        )
