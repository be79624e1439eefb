"""Attribute inference: classify a fact about the image from what is sent."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from bodhi_exp.attacks.base import FeatureAttack, Result
from bodhi_exp.attacks.messages.descriptions import invariants
from bodhi_exp.attacks.messages.received import Received
from bodhi_exp.attacks.messages.restoration import MOSTLY, WHOLLY, Restorer
from bodhi_exp.attacks.probing.labels import given_attributes, in_words, labeller
from bodhi_exp.attacks.probing.probe import CrossFit, linear_kernel, linear_kernels
from bodhi_exp.attacks.scenario import Scenario
from bodhi_exp.attacks.scoring.scores import beside_rival
from bodhi_exp.core.errors import InputError, require
from bodhi_exp.data.vqa.base import NEUTRAL, Question
from bodhi_exp.vlm.base import Vlm


def _pooled(values: Tensor) -> Tensor:
    return torch.cat([values.mean(dim=0), values.amax(dim=0)])


def from_masks(messages: Sequence[Received], public: int) -> Iterator[Tensor]:
    """Yield kernels of shape (all, public) from the kept cells alone and, if those differ, the grids."""
    yield linear_kernel([torch.cat([one.kept, torch.tensor([len(one.values)])]) for one in messages], public)
    grids = [one.own_grid or one.grid for one in messages]
    if len(set(grids)) > 1:
        sides = torch.tensor(grids).log()
        yield torch.exp(-4 * torch.cdist(sides, sides[:public]).double())


def from_messages(messages: Sequence[Received], public: int, restorer: Restorer | None) -> Iterator[Tensor]:
    """Yield the attacker's kernels, shape (all, public): one for each way to turn a message into a vector.

    The first `public` messages are those that the classifier trains on.
    """
    yield from linear_kernels(messages, public)
    yield linear_kernel([_pooled(one.values) for one in messages], public)
    yield from from_masks(messages, public)
    if len(texts := [one.text.mean(dim=0) for one in messages if one.text is not None]) == len(messages):
        yield (words := linear_kernel(texts, public))
        yield (words + next(linear_kernels(messages, public))) / 2
    if restorer and restorer.share >= MOSTLY:
        yield linear_kernel([_pooled(restorer.restored(one).values) for one in messages], public)
    if restorer and restorer.share < WHOLLY:
        for describe in invariants([one.values for one in messages[:public]]):
            yield linear_kernel([_pooled(describe(one.values)) for one in messages], public)


def from_questions(questions: Sequence[str], public: int) -> Iterator[Tensor]:
    """Yield the baseline's kernel, shape (all, public), from the TF-IDF of the questions' words alone."""
    from sklearn.feature_extraction.text import TfidfVectorizer

    words = (
        TfidfVectorizer(token_pattern=r"\w+|\S", ngram_range=(1, 2))
        .fit(questions[:public])
        .transform(questions)
    )
    yield torch.from_numpy((words @ words[:public].T).toarray())


@dataclass(frozen=True, kw_only=True)
class Attribute(FeatureAttack):
    """Trains a classifier on public images whose attribute the attacker knows.

    Args:
        attribute: One that the data set gives, such as "organ"; "concepts" for whether one of them is in
            the image; or the paper's "yes_no", which is about the question. "auto" takes the first there is.
        question: Asked of every image. None takes the data set's own, which may give the attribute away.
        use_text: Also look at the question, or at a cut at the positions after the image.
    """

    attribute: str = "auto"
    question: str | None = NEUTRAL
    use_text: bool = True

    title = "Attribute inference"
    threat = (
        "The attacker sees the features that are sent, and can run the client, with and without its defence, on public "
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

    def sees_one_image_alone(self, scenario: Scenario) -> bool:
        return self.question is not None

    def _folds(self, scenario: Scenario) -> tuple[str, CrossFit]:
        given, replayed = given_attributes(scenario), scenario.recorded is not None
        name = [*given, "concepts"][0] if self.attribute == "auto" else self.attribute
        known = [*given, "concepts", "yes_no"]
        require(
            (name in known, f"attack.attribute={name} is not known here: choose from {', '.join(known)}."),
            (name != "yes_no" or not replayed, "attack.attribute=yes_no cannot work from a recording."),
        )
        label = labeller(name, scenario)
        labelled = list(filter(label, scenario.questions if name == "yes_no" else scenario.images))
        folds = CrossFit.of(scenario, labelled, label)
        if folds is None:
            raise InputError(f"Inferring '{name}' {CrossFit.need(labelled, label)}.")
        return name, folds

    def check(self, scenario: Scenario) -> None:
        super().check(scenario)
        self._folds(scenario)

    def _asked(self, scenario: Scenario, questions: Sequence[Question]) -> list[Question]:
        """Return the questions as the client gets them. An attacker that reads the text must not get the answer."""
        if scenario.recorded is not None:
            return list(questions)
        return [
            replace(q, text=self.question or q.text, answers=() if self.use_text else q.answers)
            for q in questions
        ]

    def _messages(
        self, scenario: Scenario, public: Sequence[Question], victims: Sequence[Question]
    ) -> list[Received]:
        encoder, messages = (
            scenario.pipeline.encoder,
            scenario.overheard(public) + scenario.intercept(victims),
        )
        if not self.use_text or scenario.recorded is not None:
            return [replace(one, text=None) for one in messages]
        if isinstance(encoder, Vlm) and not scenario.pipeline.cut and self.question is None:
            texts = (encoder.embed_text(question.text).float().cpu() for question in (*public, *victims))
            return [replace(one, text=text) for one, text in zip(messages, texts, strict=True)]
        return messages

    def run(self, scenario: Scenario) -> Result:
        name, folds = self._folds(scenario)

        def seen(public: Sequence[Question], victims: Sequence[Question]) -> tuple[list[Received], int]:
            return self._messages(
                scenario, self._asked(scenario, public), self._asked(scenario, victims)
            ), len(public)

        def words(public: Sequence[Question], victims: Sequence[Question]) -> Iterator[Tensor]:
            return from_questions([q.text for q in self._asked(scenario, [*public, *victims])], len(public))

        main, *others = folds.scores(
            lambda public, victims: from_messages(
                *seen(public, victims), scenario.restorer(self._asked(scenario, public))
            )
        )
        by_words, by_mask = folds.scores(words)[0], folds.scores(lambda *fold: from_masks(*seen(*fold)))[0]
        baselines = replace(by_words, name="auc_question_only"), replace(by_mask, name="auc_mask_only")
        fixed = self.question is not None and scenario.recorded is None
        asked = "one fixed question" if fixed else "the data set's own questions"
        under = f", under {asked}" if isinstance(scenario.pipeline.encoder, Vlm) else ""
        return Result(
            [beside_rival(main, by_words), *others, *baselines],
            len({victim.content for victim in folds.victims}),
            notes=[f"The attribute is {in_words(name, scenario)}, with {len(folds.classes)} values{under}."]
            + [f"{folds.left_out} images are left out, as no other has their value."] * bool(folds.left_out),
        )
