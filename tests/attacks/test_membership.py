"""Membership inference finds the canaries that were trained on, and nothing in a model that never saw them."""

from dataclasses import replace

import numpy as np
import pytest

from bodhi_exp.attacks import membership
from bodhi_exp.attacks.finetuning.candidates import epochs_of, with_given_adapter, with_own_victim
from bodhi_exp.attacks.membership import Membership
from bodhi_exp.attacks.scenario import Scenario
from bodhi_exp.attacks.scoring.conclusion import Finding, measure
from bodhi_exp.client.settings import settings_of
from bodhi_exp.client.stages import Stages
from bodhi_exp.client.vlm_pipeline import VlmPipeline
from bodhi_exp.core.errors import InputError
from bodhi_exp.mechanisms.noise import Noise
from bodhi_exp.pruning.baselines import Random
from bodhi_exp.reporting.attack import lead_of
from bodhi_exp.training.adapters import Lora
from bodhi_exp.training.members import write_members
from bodhi_exp.training.paradigms import Centralized, Federated, Split
from bodhi_exp.training.schedule import Schedule
from bodhi_exp.vlm.adapters import Adapter
from tests.training.small import questions
from tests.vlm.tiny import tiny_vlm

DATA = questions(40, each=2)
ATTACK = Membership(questions=12, canaries=32, epochs=14, reference=True)
SCHEDULE = Schedule(rounds=1, batch_size=8, learning_rate=1e-2)


@pytest.fixture(scope="module")
def scenario(tmp_path_factory):
    pipeline = VlmPipeline(tiny_vlm(tmp_path_factory, "coarse"))
    return Scenario(pipeline, DATA, schedule=SCHEDULE, lora=Lora(rank=8, alpha=16, dropout=0.0))


def images(*groups):
    return {question.content for group in groups for question in group}


def test_canaries_that_were_trained_on_are_found(scenario):
    finding = measure(ATTACK, scenario)
    metrics = finding.metrics
    assert finding.conclusion == "leaks" and finding.result.main.name == "auc_canaries"
    assert list(finding.controls) == ["auc_canaries", "auc"]
    assert metrics["auc_canaries"] > 0.9 and metrics["tpr_at_10_canaries"] > 0.7
    assert metrics["auc"] < metrics["auc_canaries"] and (metrics["canaries"], metrics["questions"]) == (
        32,
        24,
    )
    assert [one.read[:8] for one in finding.result.examples[:2]] == ["a member", "not a me"]
    assert "the canaries' AUC" in lead_of(finding, scenario)[0]
    # Had the main score failed behind a defence, another that works would deny it the credit.
    assert "beats its baseline" in finding.result.doubt


def test_nothing_is_found_in_a_victim_that_trained_on_other_canaries(scenario, monkeypatch):
    tuned = membership._tuned
    other = with_own_victim(
        replace(scenario, pipeline=replace(scenario.pipeline, seed=1), questions=questions(48)[40:]),
        questions=4, canaries=32, epochs=4, reference=False,
    )  # fmt: skip
    monkeypatch.setattr(membership, "_tuned", lambda run, whose: tuned(other.victim, whose))
    result = replace(ATTACK, reference=False).run(scenario)
    assert not any(score.works for score in result.scores) and not result.doubt
    assert Finding(ATTACK, result, {result.main.name: result.main}).conclusion == "no conclusion"


@pytest.mark.parametrize("paradigm", [Centralized(), Federated(clients=3), Split(clients=2, per_client=True)])
def test_the_sides_are_what_was_trained_on_and_the_reference_shares_no_image(scenario, paradigm):
    game = with_own_victim(
        replace(scenario, paradigm=paradigm), questions=200, canaries=64, epochs=3, reference=True
    )
    natural, canaries = game.natural, game.canaries
    own = {q.key for q in game.victim.trained_on("client-1" if paradigm.name == "split" else "")}
    assert own == {q.key for q in (*natural.members, *canaries.members)}
    assert not {q.key for q in game.victim.trained_on()} & {q.key for q in canaries.others}
    assert len(canaries.questions) == 64 and images(canaries.questions) <= images(natural.members)
    assert not images(natural.others) & images(*game.victim.shards)
    assert not images(*game.reference.shards) & images(natural.questions, *game.victim.shards)
    assert not {q.answer for q in game.reference.trained_on()} & {q.answer for q in canaries.questions}
    assert 3 <= epochs_of(game.victim) < 3.5


def test_a_canary_that_the_schedule_does_not_reach_is_no_member(scenario):
    short = replace(scenario, schedule=replace(SCHEDULE, steps=3))
    game = with_own_victim(short, questions=200, canaries=64, epochs=None, reference=False)
    assert len(game.natural.members) + len(game.canaries.members) == 24 and len(game.canaries.questions) < 64


def with_adapter(scenario, folder, dealt, trained):
    """Return the scenario with an adapter that is tuned on `trained`."""
    run = with_own_victim(scenario, questions=4, canaries=0, epochs=1, reference=False).victim
    membership._tuned(replace(run, shards=[trained]), "victim's").save(folder / "adapter")
    settings = settings_of(schedule=replace(SCHEDULE, learning_rate=3e-3), lora=scenario.lora)
    write_members(folder, {"client-1": trained}, dealt, settings)
    return replace(scenario, pipeline=replace(scenario.pipeline, adapter=Adapter.load(folder)))


def test_a_given_adapter_has_no_canaries_and_a_reference_if_images_are_left(scenario, tmp_path, capsys):
    given = with_adapter(scenario, tmp_path, DATA[:16], DATA[:8])
    result = replace(ATTACK, epochs=1).run(given)
    assert result.main.name == "auc" and result.figures == {
        "questions": 16,
        "canaries": 0,
        "reference_questions": 12,
    }
    assert "No canary can be planted" in result.notes[0] and result.notes[0] in capsys.readouterr().err

    def game(data):
        return with_given_adapter(replace(given, questions=data), questions=200, epochs=1, reference=True)

    whole, few = game(DATA), game(DATA[:30])
    assert whole.reference.plan.schedule.learning_rate == 3e-3
    assert not images(*whole.reference.shards) & images(whole.natural.questions)
    assert few.reference is None and "untuned model calibrates" in few.notes[0]


def test_repeated_queries_average_fresh_noise_under_the_same_mask(scenario):
    def losses(queries, scale):
        client = replace(
            scenario.pipeline, policy=Random(ratio=0.5), stages=Stages(Noise(family="gaussian", scale=scale))
        )
        return np.array(membership._losses(replace(scenario, queries=queries), client, DATA[:6]))

    assert losses(4, 1e-9) == pytest.approx(losses(1, 1e-9), abs=1e-5)
    mean = losses(16, 1.0)
    assert np.abs(losses(8, 1.0) - mean).mean() < np.abs(losses(1, 1.0) - mean).mean() / 2


@pytest.mark.parametrize("setting", [{"canaries": 3}, {"canaries": -1}, {"epochs": 0}, {"questions": 1}])
def test_a_bad_setting_is_named(setting):
    with pytest.raises(InputError, match="^{}={}".format(*next(iter(setting.items())))):
        Membership(**setting)


def test_a_victim_that_cannot_be_trained_is_refused_with_the_remedy(scenario):
    with pytest.raises(InputError, match=r"5 clients cannot share .* raise attack\.questions"):
        replace(ATTACK, questions=2).check(replace(scenario, paradigm=Federated()))


def test_epochs_take_the_place_of_the_schedules_steps():
    assert "schedule.steps" in Membership(epochs=None).training_settings(tuned=False)
    read = ATTACK.training_settings(tuned=False)
    assert "schedule.rounds" in read and not {"schedule", "schedule.steps"} & set(read)
    assert not ATTACK.training_settings(tuned=True)
