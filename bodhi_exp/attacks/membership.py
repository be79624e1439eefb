"""Membership inference: was this example trained on?"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields, replace
from typing import Annotated, ClassVar

import numpy as np
from numpy.typing import ArrayLike, NDArray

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

_FEWEST_CANARIES = 16  # with fewer, even a perfect ranking may be chance
_NO_CANARIES = (
    "No canary can be planted in an adapter that is already tuned, and rarer examples may leak more."
)


def _log_odds(losses: ArrayLike) -> NDArray[np.float64]:
    values = np.maximum(losses, 1e-6)
    return np.asarray(-values - np.log(-np.expm1(-values)))


def membership_scores(losses: ArrayLike, reference: ArrayLike) -> NDArray[np.float64]:
    """Score each candidate by how far tuning raised its answer's log-odds, shape (candidates, 2).

    The columns are for "not a member" and "a member". The first is the median, so half are called members.

    Args:
        losses: The answers' losses under the tuned model, shape (candidates,).
        reference: The same under a model that was not tuned on any candidate.
    """
    rise = _log_odds(losses) - _log_odds(reference)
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
    asked = []
    for question in questions:
        same = {field.name: getattr(question, field.name) for field in fields(Question)}
        asked += [_Repeat(**same, noise_key=one.noise_key) for one in redrawn(Request.of(question), draws)]
    return list(np.reshape(Evaluator(asked).losses(client), (-1, draws)).mean(axis=1))


def _tuned(run: Run, whose: str) -> Adapter:
    """Train, and return the one adapter or the first client's."""
    console.print(f"Tuning the {whose} adapter.")
    return tuned_adapter(run)


def _guesses(
    scenario: Scenario, questions: Sequence[Question], victim: Adapter, reference: Adapter | None
) -> tuple[NDArray[np.float64], NDArray[np.float64]]:
    """Return the candidates' `membership_scores` with their images, and from the questions alone."""
    clients = [scenario.vlm_pipeline]
    if scenario.pipeline.stages.are_on:
        clients.append(scenario.vlm_pipeline.without_stages())

    def losses(client: VlmPipeline, adapter: Adapter | None) -> list[float]:
        return _losses(scenario, replace(client, adapter=adapter), questions)

    # The model does best on the input that it was tuned for, which the attacker can tell without any label.
    best = min(clients, key=lambda client: sum(losses(client, victim)))
    blind = without_image(scenario.vlm_pipeline)
    return (
        membership_scores(losses(best, victim), losses(best, reference)),
        membership_scores(losses(blind, victim), losses(blind, reference)),
    )


def _examples(
    scenario: Scenario, candidates: Candidates, guesses: NDArray[np.float64], count: int
) -> list[Example]:
    """Return the first members and non-members in turn, however they were scored."""
    first, questions, shown = len(candidates.others), candidates.questions, []
    pairs = zip(range(first, len(questions)), range(first), strict=False)
    for row in [row for pair in pairs for row in pair][:count]:
        question, (median, rise) = questions[row], guesses[row]
        truth = f'{"a member" if row >= first else "not a member"}. {question.text} "{question.answer}"'
        place = f"suspect {1 + np.sum(guesses[:, 1] > rise)} of {len(guesses)}"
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
    reveals = "tell whether an example was trained on"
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
        rule = f"must be a whole number, {_FEWEST_CANARIES} or more. 0 plants none"
        return [(not 0 < self.canaries < _FEWEST_CANARIES, f"canaries={self.canaries} {rule}.")]

    def check(self, scenario: Scenario) -> None:
        super().check(scenario)
        answered = all(question.answers for question in scenario.questions)
        require((answered, "Membership needs answers: choose a VQA data set."))
        self._game(scenario)

    def has_control(self, scenario: Scenario) -> bool:
        return scenario.vlm_pipeline.adapter is None

    def training_settings(self, *, tuned: bool) -> Sequence[str]:
        if tuned:  # the reference is tuned as the adapter's own run was
            return ()
        idle = () if self.epochs is None else ("steps",)
        return ["paradigm", "lora", *(f"schedule.{f.name}" for f in fields(Schedule) if f.name not in idle)]

    def _game(self, scenario: Scenario) -> Game:
        if scenario.vlm_pipeline.adapter:
            return with_given_adapter(scenario, self.questions, self.epochs, reference=self.reference)
        return with_own_victim(scenario, self.questions, self.canaries, self.epochs, reference=self.reference)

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
        groups = [(natural, list(map(scenario.cluster, natural.questions)), "", EXAMPLES)]
        if canaries.members:
            coins = [canary.id for canary in canaries.questions]
            groups = [(canaries, coins, "_canaries", EXAMPLES - 2), *groups]
        scores, examples = list[Score](), list[Example]()
        for candidates, clusters, suffix, shown in groups:
            guesses, blind = _guesses(scenario, candidates.questions, victim, reference)
            for score in classification(candidates.labels, guesses, clusters, seed=scenario.seed):
                scores.append(replace(score, name=score.name + suffix))
            blind_auc = classification(candidates.labels, blind, clusters, seed=scenario.seed)[0]
            scores.append(replace(blind_auc, name=f"auc{suffix}_question_only"))
            examples += _examples(scenario, candidates, guesses, min(shown, EXAMPLES - len(examples)))

        figures: dict[str, float] = {
            "questions": len(natural.questions),
            "canaries": len(canaries.questions),
            "reference_questions": size_of(game.reference) if game.reference else 0,
        }
        if game.victim:
            figures["epochs"] = epochs_of(game.victim)
        images = len({question.content for question in (*natural.questions, *canaries.questions)})
        doubt = self.doubt_from([score for score in scores[1:] if not score.name.startswith("balanced")])
        notes = [*caveats, *_notes(game)]
        return Result(scores, images, figures, notes, examples=examples, doubt=doubt, compared=("auc",))
