"""Attacks that name a fact about the victim's image."""

from abc import abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Annotated, Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from bodhi_exp.attacks.base import FeatureAttack, GuessingAttack, Result
from bodhi_exp.attacks.messages.received import Received
from bodhi_exp.attacks.messages.sender import Messages
from bodhi_exp.attacks.probing.kernels import from_masks, from_questions
from bodhi_exp.attacks.probing.labels import given_attributes, in_words, labeller
from bodhi_exp.attacks.probing.probe import FEWEST_OF_A_CLASS, MOST_EXAMPLES, CrossFit
from bodhi_exp.attacks.scenario import Scenario, requests_of
from bodhi_exp.attacks.scoring.scores import Score, beside_rival
from bodhi_exp.attacks.view import AttackerView
from bodhi_exp.core.constraints import at_least
from bodhi_exp.core.errors import InputError, require
from bodhi_exp.data.vqa.base import NEUTRAL, Question


@dataclass(frozen=True, kw_only=True)
class Labelling(FeatureAttack):
    """The experiment of attribute inference: the labels, each fold's view, and the baselines.

    Args:
        attribute: One that the data set gives, such as "organ"; "concepts" for whether one of them is in
            the image; or the paper's "yes_no", which is about the question. "auto" takes the first there is.
        question: Asked of every image. None takes the data set's own, which may give the attribute away.
        use_text: Also look at the question, or at a cut at the positions after the image.
        examples: The most labelled images, or questions, that are used. The classes take turns. None is all.
    """

    attribute: str = "auto"
    question: str | None = NEUTRAL
    use_text: bool = True
    examples: Annotated[int, at_least(16)] | None = MOST_EXAMPLES

    reveals = "infer a hidden label"
    threat = (
        "The attacker sees the features that are sent, and can run the client, with and without its defence, on public "
        "images whose attribute it knows."
    )

    def conditions(self) -> list[tuple[object, str]]:
        return [
            (self.question is None or self.question.strip(), "question is empty: give some text, or null."),
            (
                self.attribute != "yes_no" or self.question is None,
                "attribute=yes_no is about the data set's own questions: set question=null.",
            ),
        ]

    def sees_one_image_alone(self, scenario: Scenario) -> bool:
        return self.question is not None

    def _folds(self, scenario: Scenario) -> tuple[str, CrossFit, int]:
        """Return the attribute's name, the folds, and how many labelled examples there are in all."""
        given, replayed = given_attributes(scenario), scenario.recorded is not None
        name = [*given, "concepts"][0] if self.attribute == "auto" else self.attribute
        known = [*given, "concepts", "yes_no"]
        require(
            (name in known, f"attack.attribute={name} is not known here: choose from {', '.join(known)}."),
            (name != "yes_no" or not replayed, "attack.attribute=yes_no cannot work from a recording."),
        )
        label = labeller(name, scenario)
        labelled = list(filter(label, scenario.questions if name == "yes_no" else scenario.images))
        folds = CrossFit.of(
            scenario, scenario.sample(labelled, self.examples, label, FEWEST_OF_A_CLASS), label
        )
        if folds is None:
            raise InputError(f"Inferring '{name}' {CrossFit.need(labelled, label)}.")
        return name, folds, len(labelled)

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

    def _with_text(self, scenario: Scenario, messages: Messages, asked: Sequence[Question]) -> Messages:
        """Return the messages with as much of their questions as the attacker may read."""
        if not self.use_text or scenario.recorded is not None:
            return messages.map(lambda one: replace(one, text=None))
        if scenario.on_vlm and scenario.pipeline.sends_tokens and self.question is None:
            texts = [scenario.vlm.embed_text(question.text).float().cpu() for question in asked]
            return messages.map(lambda one, text: replace(one, text=text), texts)
        return messages

    def _view(self, folds: CrossFit, public: Sequence[Question], victims: Sequence[Question]) -> AttackerView:
        scenario, labels = folds.scenario, list(map(folds.label, public))
        public, victims = self._asked(scenario, public), self._asked(scenario, victims)
        view = scenario.view(
            requests_of(public), self._with_text(scenario, scenario.intercept(victims), victims)
        )
        examples = self._with_text(scenario, scenario.overheard(public), public)
        return replace(view, labels=labels, examples=examples.map(Received.copy))

    @abstractmethod
    def _scores(self, folds: CrossFit) -> list[Score]:
        """Play the attacker on each fold's view, and return its figures, the AUC first."""

    def run(self, scenario: Scenario) -> Result:
        name, folds, labelled = self._folds(scenario)

        def words(public: Sequence[Question], victims: Sequence[Question]) -> Iterator[Tensor]:
            return from_questions([q.text for q in self._asked(scenario, [*public, *victims])], len(public))

        def masks(public: Sequence[Question], victims: Sequence[Question]) -> Iterator[Tensor]:
            view = self._view(folds, public, victims)
            return from_masks(view.examples + view.intercepted, len(public))

        main, *others = self._scores(folds)
        by_words = replace(folds.scores(words)[0], name="auc_question_only")
        by_mask = replace(folds.scores(masks)[0], name="auc_mask_only")
        note = f"The attribute is {in_words(name, scenario)}, with {len(folds.classes)} values"
        if scenario.on_vlm:
            is_fixed = self.question is not None and scenario.recorded is None
            note += ", under one fixed question" if is_fixed else ", under the data set's own questions"
        notes = [f"{note}."]
        if self.examples and labelled > self.examples:
            notes.append(f"A random {self.examples:,} of {labelled:,} examples were used, in those classes.")
        if folds.left_out:
            notes.append(f"{folds.left_out} images are left out, as no other has their value.")
        images = len({victim.content for victim in folds.victims})
        return Result([beside_rival(main, by_words), *others, by_words, by_mask], images, notes=notes)


@dataclass(frozen=True, kw_only=True)
class LabelAttack(Labelling, GuessingAttack):
    """Each guess is one of `view.classes`, or a score for each of them, which gives the stronger AUC."""

    def _as_scores(self, guess: Any, classes: Sequence[str]) -> NDArray[np.float64]:
        if isinstance(guess, str) and guess in classes:
            return np.asarray(np.equal(classes, guess), float)
        if np.shape(guess) != (len(classes),):
            advice = (
                f"give one of view.classes, such as {classes[0]!r}, or a score for each of the {len(classes)}"
            )
            raise InputError(f"{self.title} guessed {np.shape(guess) or repr(guess)}: {advice}.")
        scores = torch.as_tensor(guess).detach().cpu().double()
        require((scores.isfinite().all(), f"{self.title} guessed {scores.tolist()}: give finite scores."))
        # Only the differences count, so that distances and logits rank the victims as probabilities do.
        return (scores - scores.mean()).numpy()

    def _scores(self, folds: CrossFit) -> list[Score]:
        scores = []
        for public, victims in folds.splits:
            guesses = self.guesses(self._view(folds, public, victims), victims, folds.scenario.seed)
            scores += [self._as_scores(guess, folds.classes) for guess in guesses]
        return folds.scores_of(np.stack(scores))
