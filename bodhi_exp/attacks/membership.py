"""Membership inference: was this example trained on?"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, fields, replace
from functools import partial
from typing import Annotated, ClassVar

import numpy as np
from numpy.typing import NDArray

from bodhi_exp.attacks.base import Attack, Result
from bodhi_exp.attacks.finetuning.candidates import (
    Candidates,
    Game,
    epochs_of,
    size_of,
    with_given_adapter,
    with_own_victim,
)
from bodhi_exp.attacks.messages.repeats import redrawn
from bodhi_exp.attacks.scenario import Scenario
from bodhi_exp.attacks.scoring.examples import EXAMPLES, Example, example
from bodhi_exp.attacks.scoring.scores import Score, classification
from bodhi_exp.client.evaluator import Evaluator, without_image
from bodhi_exp.client.pipeline import Request
from bodhi_exp.client.vlm_pipeline import VlmPipeline
from bodhi_exp.core.constraints import Count, CountOrZero, at_least
from bodhi_exp.core.errors import require
from bodhi_exp.core.progress import console, warn
from bodhi_exp.data.vqa.base import Question
from bodhi_exp.training.run import Run
from bodhi_exp.training.schedule import Schedule
from bodhi_exp.training.tuning import tuned_adapter
from bodhi_exp.vlm.adapters import Adapter

Losses = Callable[[Sequence[Question]], Sequence[float]]

_FEWEST_CANARIES = 16  # with fewer, even a perfect ranking may be chance
_NO_CANARIES = (
    "No canary can be planted in an adapter that is already tuned, and rarer examples may leak more."
)


def suspicion(candidates: Sequence[Question], tuned: Losses, untuned: Losses) -> NDArray[np.float64]:
    """Score each candidate by how far tuning raised its answer's log-odds, shape (candidates, 2).

    The columns are for "not a member" and "a member". The first is the median, so half are called members.

    Args:
        untuned: The losses under a model that was not tuned on any candidate, such as a reference adapter.
    """

    def odds(losses: Losses) -> NDArray[np.float64]:
        values = np.maximum(losses(candidates), 1e-6)
        return np.asarray(-values - np.log(-np.expm1(-values)))

    rise = odds(tuned) - odds(untuned)
    return np.column_stack([np.full(len(rise), np.median(rise)), rise])


@dataclass(frozen=True)
class _Repeat(Question):
    """A question that is asked again. Its key gives it fresh noise, where another seed would change the masks too."""

    noise_key: str = ""

    @property
    def key(self) -> str:
        return self.noise_key


def _losses(scenario: Scenario, client: VlmPipeline, questions: Sequence[Question]) -> list[float]:
    """Return each answer's loss, averaged over `scenario.queries` draws of the stages."""
    draws = scenario.queries if client.stages.are_on else 1
    asked = [
        _Repeat(
            **{field.name: getattr(question, field.name) for field in fields(Question)},
            noise_key=one.noise_key,
        )
        for question in questions
        for one in redrawn(Request.of(question), draws)
    ]
    return list(np.reshape(Evaluator(asked).losses(client), (-1, draws)).mean(axis=1))


def _tuned(run: Run, whose: str) -> Adapter:
    """Train, and return the one adapter or the first client's."""
    console.print(f"Tuning the {whose} adapter.")
    return tuned_adapter(run)


def _suspicions(
    scenario: Scenario, questions: Sequence[Question], victim: Adapter, reference: Adapter | None
) -> tuple[NDArray[np.float64], NDArray[np.float64]]:
    """Return the candidates' scores with their images, and without."""
    pair = [replace(scenario.vlm_pipeline, adapter=adapter) for adapter in (victim, reference)]
    routes = [pair, [one.without_stages() for one in pair]] if scenario.vlm_pipeline.stages.are_on else [pair]
    # The model does best on the input that it was tuned for, which the attacker can tell without any label.
    best = min(routes, key=lambda route: sum(_losses(scenario, route[0], questions)))

    def through(tuned: VlmPipeline, untuned: VlmPipeline) -> NDArray[np.float64]:
        return suspicion(questions, partial(_losses, scenario, tuned), partial(_losses, scenario, untuned))

    return through(*best), through(*map(without_image, pair))


def _scores(
    candidates: Candidates, ranks: Sequence[NDArray[np.float64]], units: Sequence[str], suffix: str, seed: int
) -> list[Score]:
    """Return every figure from the scores with the images, and then the AUC from those without."""
    seeing, blind = (classification(candidates.labels, one, units, seed=seed) for one in ranks)
    named = [replace(score, name=score.name + suffix) for score in seeing]
    return [*named, replace(blind[0], name=f"auc{suffix}_question_only")]


def _examples(
    scenario: Scenario, candidates: Candidates, ranks: NDArray[np.float64], count: int
) -> list[Example]:
    """Return the first members and non-members in turn, however they were scored."""
    first, questions, shown = len(candidates.others), candidates.questions, []
    pairs = zip(range(first, len(questions)), range(first), strict=False)
    for row in [row for pair in pairs for row in pair][:count]:
        question, (median, rise) = questions[row], ranks[row]
        truth = f'{"a member" if row >= first else "not a member"}. {question.text} "{question.answer}"'
        place = f"suspect {1 + np.sum(ranks[:, 1] > rise)} of {len(ranks)}"
        read = f"{'a member' if rise > median else 'not a member'} ({place})"
        shown.append(example(scenario, question, truth, read))
    return shown


def _notes(game: Game) -> list[str]:
    natural, canaries, notes = game.natural, game.canaries, []
    if canaries.members:
        notes.append(
            f"Of {len(canaries.questions)} canaries, training had {len(canaries.members)}. Their answers are "
            "random, so they are easy to find, and their intervals are over the canaries."
        )
    notes.append(
        f"The {len(natural.questions)} natural questions are the data set's own, and half are members."
    )
    if game.victim:
        size, epochs = size_of(game.victim), epochs_of(game.victim)
        notes.append(
            f"The victim was tuned for {epochs:.3g} epochs on {size} questions; more epochs leak more."
        )
    if game.reference:
        size = size_of(game.reference)
        notes.append(f"The reference adapter was tuned on {size} questions about other images.")
    return [*notes, "A figure from the question alone is the same attack without the image."]


@dataclass(frozen=True, kw_only=True)
class Membership(Attack):
    """Tells questions that a model was tuned on from others, by how far tuning lowered their losses.

    Without an adapter, a victim is first tuned on one fold, with `paradigm`, `schedule` and the defence.

    Args:
        questions: Score at most this many natural members, and as many others.
        canaries: How many to draw. About half are trained on, and their AUC is then the main score.
        epochs: Train for this many passes, in place of `schedule.steps`, and on no more questions than are scored.
        reference: Calibrate against an adapter that is tuned on other images, in place of the untuned model.
    """

    questions: Annotated[int, at_least(2)] = 200
    canaries: CountOrZero = 64
    epochs: Count | None = 4
    reference: bool = True

    title = "Membership inference"
    threat = (
        "The attacker holds candidate examples, each an image, a question and its answer, and sees their losses "
        "under the tuned model, with and without the client's stages. It knows how that model was tuned, and may tune "
        "a reference adapter likewise on images that no candidate is about. It is told of no candidate whether it is "
        "a member. The natural non-members are about images that no client had."
    )
    baseline = "The baseline is chance, which for the canaries is exact: a fair coin made each a member."
    labels: ClassVar[Mapping[str, str]] = {
        "auc_canaries": "the canaries' AUC",
        "balanced_accuracy_canaries": "the canaries' balanced accuracy",
        "tpr_at_10_canaries": "the canaries' TPR at 10% FPR",
        "tpr_at_1_canaries": "the canaries' TPR at 1% FPR",
        "auc_canaries_question_only": "the canaries' AUC from the question alone",
        "auc": "the natural questions' AUC",
        "balanced_accuracy": "the natural questions' balanced accuracy",
        "tpr_at_10": "the natural questions' TPR at 10% FPR",
        "tpr_at_1": "the natural questions' TPR at 1% FPR",
        "auc_question_only": "the natural questions' AUC from the question alone",
    }
    highlights = ("auc",)
    paradigms = ("centralized", "federated", "split", "u_shaped")
    reads_recordings = False

    def conditions(self) -> list[tuple[object, str]]:
        problem = (
            f"canaries={self.canaries} must be a whole number, {_FEWEST_CANARIES} or more. 0 plants none."
        )
        return [
            (not 0 < self.canaries < _FEWEST_CANARIES, problem),
            (isinstance(self.reference, bool), f"reference={self.reference} must be true or false."),
        ]

    def check(self, scenario: Scenario) -> None:
        super().check(scenario)
        require(
            (all(q.answers for q in scenario.questions), "Membership needs answers: choose a VQA data set.")
        )
        self._game(scenario)

    def has_control(self, scenario: Scenario) -> bool:
        return scenario.vlm_pipeline.adapter is None

    def training_settings(self, *, tuned: bool) -> Sequence[str]:
        if tuned:  # the reference is tuned as the adapter's own run was
            return ()
        idle = () if self.epochs is None else ("steps",)
        return ["paradigm", "lora", *(f"schedule.{f.name}" for f in fields(Schedule) if f.name not in idle)]

    def _game(self, scenario: Scenario) -> Game:
        plan = (
            with_given_adapter
            if scenario.vlm_pipeline.adapter
            else partial(with_own_victim, canaries=self.canaries)
        )
        return plan(scenario, questions=self.questions, epochs=self.epochs, reference=self.reference)

    def run(self, scenario: Scenario) -> Result:
        game = self._game(scenario)
        natural, canaries = game.natural, game.canaries
        caveats = list(game.notes)
        if self.canaries and not game.victim:
            caveats.insert(0, _NO_CANARIES)
        for caveat in caveats:
            warn(caveat)
        victim = _tuned(game.victim, "victim's") if game.victim else scenario.vlm_pipeline.adapter
        reference = _tuned(game.reference, "reference") if game.reference else None
        assert victim

        # Each canary has a coin of its own, whereas the natural questions about an image are in or out together.
        groups = [(natural, list(map(scenario.cluster, natural.questions)), "", 2)]
        if canaries.members:
            groups.insert(
                0, (canaries, [canary.id for canary in canaries.questions], "_canaries", EXAMPLES - 2)
            )
        scores, examples = list[Score](), list[Example]()
        for candidates, units, suffix, shown in groups:
            ranks = _suspicions(scenario, candidates.questions, victim, reference)
            scores += _scores(candidates, ranks, units, suffix, scenario.seed)
            examples += _examples(scenario, candidates, ranks[0], shown if canaries.members else EXAMPLES)

        figures = {
            "questions": len(natural.questions),
            "canaries": len(canaries.questions),
            "reference_questions": size_of(game.reference) if game.reference else 0,
            **({"epochs": epochs_of(game.victim)} if game.victim else {}),
        }
        images = len({question.content for question in (*natural.questions, *canaries.questions)})
        others = (self.labels[s.name] for s in scores[1:] if s.works and not s.name.startswith("balanced"))
        doubt = next((f"{label} beats chance" for label in others), "")
        notes = [*caveats, *_notes(game)]
        return Result(scores, images, figures, notes, examples=examples, doubt=doubt, compared=("auc",))
