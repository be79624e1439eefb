"""Who is who in membership inference: the members, the non-members, and the reference adapter's shard."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields, replace
from itertools import chain
from typing import Any

from bodhi_exp.attacks.finetuning.canaries import draw_canaries
from bodhi_exp.attacks.scenario import Scenario
from bodhi_exp.client.settings import defence_settings, differences
from bodhi_exp.core.errors import require
from bodhi_exp.core.streams import stream
from bodhi_exp.data.vqa.base import Question, by_image
from bodhi_exp.data.vqa.selection import at_most
from bodhi_exp.training.adapters import Lora
from bodhi_exp.training.members import read_members
from bodhi_exp.training.run import Run
from bodhi_exp.training.schedule import Schedule

_FEWEST_IMAGES = 8  # of a reference's shard: on fewer, it would learn those images and not the task
_SKEWED = "The natural members are one client's skewed shard, so their figures mix membership with the kind of image."


@dataclass(frozen=True)
class Candidates:
    """Questions that the attacker must tell apart: `members` were trained on, and `others` were not."""

    others: Sequence[Question] = ()
    members: Sequence[Question] = ()

    @property
    def questions(self) -> list[Question]:
        """The non-members, and then the members."""
        return [*self.others, *self.members]

    @property
    def labels(self) -> list[int]:
        """1 for each member among `questions`, and 0 for each non-member."""
        return [0] * len(self.others) + [1] * len(self.members)


@dataclass(frozen=True)
class Game:
    """One membership experiment, before anything is trained.

    Args:
        natural: The data set's own questions. No client had the image of a non-member.
        victim: The run that tunes the victim, unless its adapter was given.
        reference: The attacker's run, on images that no candidate is about. Without one, it has the untuned model.
    """

    natural: Candidates
    canaries: Candidates
    victim: Run | None
    reference: Run | None
    notes: Sequence[str]


def epochs_of(run: Run) -> float:
    """Return how often a run passes over each of its questions, on average."""
    schedule = run.plan.schedule
    return schedule.rounds * schedule.steps * schedule.accumulation * schedule.batch_size / size_of(run)


def size_of(run: Run) -> int:
    """Return how many questions a run's clients have between them."""
    return sum(map(len, run.shards))


def _for_epochs(run: Run, epochs: int | None) -> Run:
    """Return a run with enough steps in a round for that many epochs, and one at least for each client."""
    if epochs is None:
        return run
    schedule = run.plan.schedule
    per_step = schedule.rounds * schedule.accumulation * schedule.batch_size
    steps = max(math.ceil(epochs * size_of(run) / per_step), len(run.shards))
    return replace(run, plan=replace(run.plan, schedule=replace(schedule, steps=steps)))


def _run(scenario: Scenario, questions: Sequence[Question], epochs: int | None) -> Run:
    """With `epochs`, `schedule.steps` is replaced later, so it must not be refused here."""
    schedule = scenario.schedule
    return Run.of(
        questions,
        replace(scenario.vlm_pipeline, adapter=None),
        scenario.folder,
        paradigm=scenario.paradigm,
        schedule=schedule if epochs is None else replace(schedule, steps=scenario.paradigm.clients),
        lora=scenario.lora,
    )


def _attacked(run: Run) -> Sequence[Sequence[Question]]:
    """Return the shards behind the adapter that is attacked: where each client has its own, the first one's."""
    paradigm = run.plan.paradigm
    return run.shards[:1] if paradigm.has_server and not paradigm.averages else run.shards


def _with_canaries(run: Run, count: int, role: str) -> tuple[Run, Candidates]:
    """Draw canaries about a run's images, and give each member to the client that has its image."""
    images = [group[0] for shard in _attacked(run) for group in by_image(shard)]
    others, members = draw_canaries(images, count, run.plan.pipeline.vlm, run.plan.seed, role)
    shards = []
    for shard in run.shards:
        own = {question.content for question in shard}
        shards.append([*shard, *(canary for canary in members if canary.content in own)])
    return replace(run, shards=shards), Candidates(others, members)


def _sample(questions: Sequence[Question], count: int) -> list[Question]:
    return [questions[index] for index in at_most(questions, count, "candidates")]


def _balanced(others: Sequence[Question], members: Sequence[Question], most: int, advice: str) -> Candidates:
    problem = f"Membership needs questions that were trained on, and images that were not: {advice}."
    require((others and members, problem))
    count = min(most, len(others), len(members))
    return Candidates(_sample(others, count), _sample(members, count))


def _image_count(questions: Sequence[Question]) -> int:
    return len({question.content for question in questions})


def _split_off_reference(
    scenario: Scenario, outside: Sequence[Question], fewest: int
) -> tuple[list[Question], list[Question]]:
    """Divide images that no client had into the non-members' and the reference's, unless they are too few."""
    names = sorted(
        set(map(scenario.cluster, outside)), key=lambda c: stream(scenario.seed, "reference", c).random()
    )
    theirs = set(names[1::2]) if len(names) >= 2 * fewest else set()
    return (
        [question for question in outside if scenario.cluster(question) not in theirs],
        [question for question in outside if scenario.cluster(question) in theirs],
    )


def _no_reference(fewest: int) -> str:
    return (
        f"No reference adapter was tuned, as that takes {2 * fewest} images that no client had. "
        "The untuned model calibrates in its place, which makes a weaker attack."
    )


def with_own_victim(
    scenario: Scenario, questions: int, canaries: int, epochs: int | None, *, reference: bool
) -> Game:
    """Plan a membership experiment in which a victim is first tuned on one fold of the data set.

    The other folds hold the non-members and the images of the attacker's reference adapter. The settings are
    those of `Membership`.
    """
    outside, inside = next(scenario.splits(scenario.questions))
    clients = len(scenario.paradigm.client_ranks)
    fewest, shard = max(_FEWEST_IMAGES, clients), list[Question]()
    if reference:
        outside, shard = _split_off_reference(scenario, outside, fewest)
    if epochs is not None:
        # Every question costs that many passes, so only those that are scored get them.
        inside = _sample(inside, min(questions, len(outside)))
        shard = _sample(shard, len(inside))
        count = min(_image_count(side) for side in (inside, shard) if side)
        advice = "raise attack.questions, add images, or lower paradigm.clients"
        require((count >= clients, f"{clients} clients cannot share {count} training images: {advice}."))
    victim, planted = _with_canaries(_run(scenario, inside, epochs), canaries, "victim")
    victim = _for_epochs(victim, epochs)
    # The reference has canaries of its own, so that it too learns what they look like.
    own = None
    if shard:
        own, _ = _with_canaries(_run(scenario, shard, epochs), canaries, "reference")
        own = _for_epochs(own, epochs)

    # A question that the schedule never reaches is no member.
    trained = {question.key for question in victim.trained_on()}
    natural_keys = trained - {canary.key for canary in planted.members}
    members = [question for question in chain(*_attacked(victim)) if question.key in natural_keys]
    planted = replace(planted, members=[canary for canary in planted.members if canary.key in trained])
    advice = "raise attack.canaries, or train for longer with attack.epochs"
    problem = f"The victim would train on {len(planted.members)} of the {canaries} canaries: {advice}."
    require((not canaries or (planted.members and planted.others), problem))
    notes = [_no_reference(fewest)] if reference and not shard else []
    if scenario.paradigm.dirichlet is not None and len(_attacked(victim)) < len(victim.shards):
        notes.append(_SKEWED)
    natural = _balanced(outside, members, questions, "add images, or train for longer with attack.epochs")
    return Game(natural, planted, victim, own, notes)


def _as_stored(scenario: Scenario, settings: Mapping[str, Any]) -> Scenario:
    """Return the scenario of an attacker who tunes alone, with the `schedule` and `lora` of a stored run."""

    def stored(name: str, kind: Any) -> Any:
        keys = {field.name: f"{name}.{field.name}" for field in fields(kind)}
        return kind(**{field: settings[key] for field, key in keys.items() if key in settings})

    alone = replace(scenario.paradigm, clients=1, dirichlet=None, exact=False)
    return replace(scenario, paradigm=alone, schedule=stored("schedule", Schedule), lora=stored("lora", Lora))


def with_given_adapter(scenario: Scenario, questions: int, epochs: int | None, *, reference: bool) -> Game:
    """Plan a membership experiment on an adapter that is already tuned, whose run has listed its members."""
    adapter = scenario.vlm_pipeline.adapter
    assert adapter and adapter.folder
    record = read_members(adapter.folder)
    inside = list(filter(record.holds, scenario.questions))
    outside = [question for question in scenario.questions if question.content not in record.images]
    shard: list[Question] = []
    if reference:
        # Images that were dealt to a client but never reached serve best, as they cost no non-members.
        spare = record.images - {question.content for question in inside}
        shard = [question for question in scenario.questions if question.content in spare]
        if _image_count(shard) < _FEWEST_IMAGES:
            outside, shard = _split_off_reference(scenario, outside, _FEWEST_IMAGES)
    advice = "give the run's data set, with dataset.split=all and no limit, and any plant with its seed"
    natural = _balanced(outside, inside, questions, advice)
    notes = [_no_reference(_FEWEST_IMAGES)] if reference and not shard else []
    changed = differences(record.settings, defence_settings(scenario.vlm_pipeline))
    if changed:
        notes.append(f"The adapter was tuned behind another defence: {changed}.")
    if record.settings.get("paradigm.per_client") and record.settings.get("paradigm.dirichlet"):
        notes.append(_SKEWED)
    if not shard:
        return Game(natural, Candidates(), None, None, notes)
    own = _run(_as_stored(scenario, record.settings), _sample(shard, questions), epochs)
    return Game(natural, Candidates(), None, _for_epochs(own, epochs), notes)
