"""Membership inference: was this example trained on?"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Self

import numpy as np
import torch
from numpy.typing import NDArray

from bodhi_exp.attacks.base import Attack, Result
from bodhi_exp.attacks.scenario import Scenario
from bodhi_exp.attacks.scores import classification
from bodhi_exp.core.errors import at_least, require
from bodhi_exp.data.vqa.base import Question
from bodhi_exp.pruning.base import Policy, Selection, View
from bodhi_exp.pruning.training import at_most
from bodhi_exp.training.adapters import Adapter
from bodhi_exp.training.examiner import Examiner
from bodhi_exp.training.members import read_members
from bodhi_exp.training.noising import Noising
from bodhi_exp.training.plan import defence_of, differences, settings_of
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
class _NoImage(Policy):
    def select(self, view: View) -> Selection:
        return Selection(torch.arange(0))

    def keeping(self, share: float) -> Self:
        return self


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
        "behind the client's pruning. It trains on nothing. The other candidates are about images that no client had."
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
        self._sides(scenario, None if scenario.client.adapter else self._run(scenario, scenario.folder))

    def has_control(self, scenario: Scenario) -> bool:
        return scenario.client.adapter is None

    def _run(self, scenario: Scenario, folder: Path) -> Run:
        system, (_, victims) = scenario.client, next(scenario.splits(scenario.questions))
        return Run.of(
            victims, system.pruner, scenario.cache, folder,
            paradigm=system.paradigm, schedule=scenario.schedule, lora=scenario.lora, noising=system.noising,
        )  # fmt: skip

    def _sides(self, scenario: Scenario, run: Run | None) -> list[list[Question]]:
        """Return as many non-members as members."""
        if run:
            inside = run.trained_on("client-1" if getattr(run.plan.paradigm, "per_client", False) else "")
            dealt = frozenset(q.content for shard in run.shards for q in shard)
        else:
            assert scenario.client.adapter and scenario.client.adapter.folder
            members = read_members(scenario.client.adapter.folder)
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
        system, notes = scenario.client, []
        if system.adapter and system.adapter.folder:
            adapter, (outside, inside) = system.adapter, self._sides(scenario, None)
            current = settings_of(**defence_of(system.pruner.policy, system.noising))
            if changed := differences(read_members(system.adapter.folder).settings, current):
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

        def scores(policy: Policy, tuned: Adapter) -> NDArray[np.float64]:
            examiner = Examiner(replace(system.pruner, policy=policy), Noising(), system.layout)
            return suspicion(
                candidates, lambda qs: examiner.losses(qs, tuned), lambda qs: examiner.losses(qs, None)
            )

        found = classification(
            [0] * len(outside) + [1] * len(inside),
            scores(system.pruner.policy, adapter),
            images := [question.content for question in candidates],
            {"question_only": scores(_NoImage(keep_positions=False), adapter)},
            seed=scenario.seed,
        )
        notes.append(
            "The question-only figure is the same attack without the image: what the text alone gives away."
        )
        return Result(found, len(set(images)), {"questions": len(candidates)}, notes)
