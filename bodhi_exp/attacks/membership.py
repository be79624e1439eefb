"""Membership inference: was this example trained on?"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
from numpy.typing import NDArray

from bodhi_exp.attacks.base import Attack, Result
from bodhi_exp.attacks.scenario import Scenario
from bodhi_exp.attacks.scores import Score, classification
from bodhi_exp.client.evaluator import Evaluator, without_image
from bodhi_exp.client.pipeline import Pipeline
from bodhi_exp.client.settings import defence_settings, differences
from bodhi_exp.core.errors import at_least, require
from bodhi_exp.data.vqa.base import Question
from bodhi_exp.data.vqa.selection import at_most
from bodhi_exp.training.members import read_members
from bodhi_exp.training.run import Run

Losses = Callable[[Sequence[Question]], Sequence[float]]


def suspicion(candidates: Sequence[Question], tuned: Losses, untuned: Losses) -> NDArray[np.float64]:
    """Score how far tuning lowered each loss, in log-odds, as (non-member, member). Half are called members."""

    def odds(losses: Losses) -> NDArray[np.float64]:
        values = np.maximum(losses(candidates), 1e-6)
        return np.asarray(-values - np.log(-np.expm1(-values)))

    rise = odds(tuned) - odds(untuned)
    return np.column_stack([np.full(len(rise), np.median(rise)), rise])


@dataclass(frozen=True, kw_only=True)
class Membership(Attack):
    """Without an adapter, a victim is first tuned on one fold, with `paradigm`, `schedule` and the defence.

    Args:
        questions: Score at most this many members, and as many others.
    """

    questions: int = 200

    title = "Membership inference"
    threat = (
        "The attacker holds candidate examples, and sees their losses under the tuned model and the untuned one, "
        "with and without the client's stages. It trains on nothing. "
        "The other candidates are about images that no client had."
    )
    paradigms = ("centralized", "federated", "split", "u_shaped")
    reads_recordings = False

    def __post_init__(self) -> None:
        require(at_least("attack.questions", self.questions, 2))

    def check(self, scenario: Scenario) -> None:
        super().check(scenario)
        require(
            (all(q.answers for q in scenario.questions), "Membership needs answers: choose a VQA data set.")
        )
        self._sides(scenario, None if scenario.pipeline.adapter else self._run(scenario, scenario.folder))

    def has_control(self, scenario: Scenario) -> bool:
        return scenario.pipeline.adapter is None

    def training_settings(self, *, tuned: bool) -> Sequence[str]:
        return () if tuned else super().training_settings(tuned=tuned)

    def _run(self, scenario: Scenario, folder: Path) -> Run:
        _, victims = next(scenario.splits(scenario.questions))
        return Run.of(
            victims,
            scenario.pipeline,
            folder,
            paradigm=scenario.paradigm,
            schedule=scenario.schedule,
            lora=scenario.lora,
        )

    def _sides(self, scenario: Scenario, run: Run | None) -> list[list[Question]]:
        """Return as many non-members as members."""
        if run:
            inside = run.trained_on("client-1" if getattr(run.plan.paradigm, "per_client", False) else "")
            dealt = frozenset(q.content for shard in run.shards for q in shard)
        else:
            assert scenario.pipeline.adapter and scenario.pipeline.adapter.folder
            members = read_members(scenario.pipeline.adapter.folder)
            inside, dealt = list(filter(members.holds, scenario.questions)), members.images
        sides = [question for question in scenario.questions if question.content not in dealt], inside
        advice = "give the run's data set, with dataset.split=all and no limit"
        require(
            (
                all(sides),
                f"Membership needs questions that were trained on, and images that were not: {advice}.",
            )
        )
        count = min(self.questions, *map(len, sides))
        return [[side[index] for index in at_most(side, count, "candidates")] for side in sides]

    def run(self, scenario: Scenario) -> Result:
        pipeline, notes = scenario.pipeline, []
        if pipeline.adapter and pipeline.adapter.folder:
            adapter, (outside, inside) = pipeline.adapter, self._sides(scenario, None)
            current = defence_settings(pipeline)
            if changed := differences(read_members(pipeline.adapter.folder).settings, current):
                notes.append(f"The adapter was tuned behind another defence: {changed}.")
        else:
            with TemporaryDirectory() as folder:
                (run := self._run(scenario, Path(folder))).prepare("in_process")
                run.train("in_process")
                adapter, *_ = run.adapters(
                    scenario.schedule.rounds
                ).values()  # the one, or the first client's
            outside, inside = self._sides(scenario, run)
        candidates = [*outside, *inside]

        images, labels = [question.content for question in candidates], [0] * len(outside) + [1] * len(inside)

        def losses(client: Pipeline) -> Losses:
            return lambda questions: Evaluator(questions).losses(client)

        def scores(client: Pipeline) -> list[Score]:
            ranks = suspicion(candidates, losses(client), losses(replace(client, adapter=None)))
            return classification(labels, ranks, images, seed=scenario.seed)

        # The model does best on the input that it was tuned for, which the attacker can tell without any label.
        tuned = replace(pipeline, adapter=adapter)
        routes = [tuned, tuned.without_stages()] if tuned.stages.are_on else [tuned]
        found = scores(min(routes, key=lambda client: sum(losses(client)(candidates))))
        found.append(replace(scores(without_image(tuned))[0], name="auc_question_only"))
        notes.append(
            "The question-only figure is the same attack without the image: what the text alone gives away."
        )
        return Result(found, len(set(images)), {"questions": len(candidates)}, notes)
