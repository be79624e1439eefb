"""The text attack reads what crosses a cut, behind any change of form, and nothing from noise."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from benchmarks import defences
from bodhi_exp.attacks.finetuning.words import Vocabulary
from bodhi_exp.attacks.messages.replay import replaying
from bodhi_exp.attacks.scoring.conclusion import judge, main_scores
from bodhi_exp.attacks.scoring.rates import paired_rate
from bodhi_exp.attacks.text import Text
from bodhi_exp.client.codecs import Codec
from bodhi_exp.client.stages import Stages
from bodhi_exp.core.errors import InputError
from bodhi_exp.core.intervals import binomial_interval
from bodhi_exp.data.recording import ServerRecording
from bodhi_exp.pruning.baselines import Random
from bodhi_exp.training.paradigms import Centralized, Split, UShaped
from tests.attacks.test_adaptation import USUAL, is_at_chance
from tests.attacks.test_controls import DATA, staged
from tests.attacks.worded import worded
from tests.training.small import trained
from tests.vlm.tiny import tiny_vlm

WORDED, ATTACK = worded(DATA[:12]), Text(strings=8, shortlist=8)


def at_cut(plain, defence, **changes):
    pipeline = replace(plain.pipeline, stages=Stages(defence, noise_at="cut"))
    return replace(plain, pipeline=pipeline, control=plain, **changes)


@pytest.fixture(scope="module")
def plain(vlm):
    return staged(vlm, None, Split(), data=WORDED)


@pytest.fixture(scope="module")
def undefended(plain):
    return ATTACK.run(plain)


def test_it_reads_the_question_and_the_answer(undefended):
    metrics = undefended.metrics()
    assert undefended.main.works and metrics["token_accuracy_baseline"] < 0.3, metrics
    assert min(metrics[f"{part}_accuracy"] for part in ("token", "question", "answer")) > 0.85, metrics
    assert any(one.read == one.truth for one in undefended.examples)


def test_forward_passes_read_more_than_the_linear_guess(plain, undefended):
    assert replace(ATTACK, shortlist=1).run(plain).main.estimate.value < undefended.main.estimate.value


def test_it_does_not_read_the_labels(vlm, undefended):
    result = ATTACK.run(staged(vlm, None, UShaped(cut=2), data=WORDED))
    assert result.metrics() == undefended.metrics()
    assert "labels" in undefended.notes[-1] and "labels" not in result.notes[-1]


@pytest.mark.parametrize("defence", USUAL)
def test_a_defence_that_loses_little_is_never_credited(plain, undefended, defence):
    scenario = at_cut(plain, defence)
    finding = judge(ATTACK, scenario, ATTACK.run(scenario), main_scores(undefended))
    if defence is defences.token_shuffle:  # a random model's states hardly depend on the token before
        assert finding.conclusion != "not detected" and finding.metrics["token_recall"] > 0.7, finding
        assert finding.result.doubt
    else:
        assert finding.conclusion == "leaks", finding


def test_overwhelming_noise_at_the_cut_leaves_the_baseline(plain, undefended):
    scenario = at_cut(plain, defences.overwhelming_noise)
    finding = judge(ATTACK, scenario, ATTACK.run(scenario), main_scores(undefended))
    assert is_at_chance(finding.result.main) and finding.conclusion == "not detected", finding
    # An attacker that fell below its prior would hide a small leak.
    assert finding.result.main.lead.value > -0.05


def test_defending_the_image_leaves_the_text(vlm):
    policy = Random(ratio=0.5, keep_positions=False)
    scenario = staged(
        vlm, None, Split(), defences.overwhelming_noise, policy=policy, codec=Codec(bits=8), data=WORDED
    )
    assert ATTACK.run(scenario).main.works


def test_repeated_queries_average_the_noise_away(plain):
    def noise(x):
        return x + x[:, -10:].std() * torch.randn_like(x)

    once, often = (ATTACK.run(at_cut(plain, noise, queries=count)).main for count in (1, 4))
    assert often.estimate.value > once.estimate.value + 0.1, (once, often)


def test_it_reads_a_recording_and_refuses_other_answers(vlm, tmp_path):
    run = trained(
        vlm, tmp_path, Split(clients=1), data=WORDED, record=True, accumulation=1, learning_rate=1e-4
    )
    adapter, recording = run.adapters(2)[""], ServerRecording(str(tmp_path))
    result = ATTACK.run(replaying(staged(vlm, None, Split(), adapter=adapter, data=WORDED), recording))
    assert result.main.estimate.value > 0.8 and result.figures["questions"] == len(run.trained_on())
    other = [replace(question, answers=("something else",)) for question in WORDED]
    with pytest.raises(InputError, match="recorded answer"):
        ATTACK.run(replaying(staged(vlm, None, Split(), data=other), recording))


@pytest.mark.parametrize("kind", ["llava", "smolvlm"])
def test_only_the_users_words_are_scored(tmp_path_factory, kind):
    vocabulary = Vocabulary(tiny_vlm(tmp_path_factory, kind, instruction="\nBe brief."))
    assert vocabulary.text(vocabulary.wording("x is 7?", "be").words) == "xis7Be"


def test_bad_settings_are_refused(vlm):
    with pytest.raises(InputError, match=r"^shortlist=0"):
        Text(shortlist=0)
    with pytest.raises(InputError, match="paradigm=split or u_shaped"):
        ATTACK.check(staged(vlm, None, Centralized()))
    with pytest.raises(InputError, match="needs questions with answers"):
        ATTACK.check(staged(vlm, None, Split(), data=[replace(q, answers=()) for q in WORDED]))


@pytest.mark.parametrize("right", [0, 7, 20])
def test_whole_images_that_are_right_or_wrong_get_the_binomial_interval(right):
    for last in (900, 901):  # equal clusters, and nearly equal ones, which are resampled
        trials = np.array([900] * 19 + [last])
        score = paired_rate("rate", trials * (np.arange(20) < right), 0 * trials, trials, range(20))
        assert score.estimate[1:] == pytest.approx(binomial_interval(right, 20), abs=0.015)
        assert score.lead.low < score.lead.high and score.works == (right > 0)


def test_the_interval_holds_where_a_few_images_fail_entirely():
    rng, covered = np.random.default_rng(0), 0
    for _ in range(60):
        hits = rng.binomial(10, np.where(rng.random(30) < 0.04, 0.0, 0.99))
        _, low, high = paired_rate("rate", hits, 0 * hits, [10] * 30, range(30)).estimate
        covered += low <= 0.96 * 0.99 <= high
    assert covered >= 57
