"""The span test finds a client's images and words in what it sends, and no image behind noise."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from benchmarks import defences
from bodhi_exp.attacks.finetuning.subspace import change_in_a_round, span_score
from bodhi_exp.attacks.finetuning.updates import FederatedVictim
from bodhi_exp.attacks.scoring.conclusion import judge, main_scores
from bodhi_exp.attacks.span import Span
from bodhi_exp.client.codecs import Pca
from bodhi_exp.core.errors import InputError
from bodhi_exp.training.adapters import Lora
from bodhi_exp.training.paradigms import Federated, Split
from tests.attacks.test_adaptation import USUAL, behind, is_at_chance
from tests.attacks.test_controls import DATA, staged
from tests.attacks.worded import worded
from tests.training.small import trained
from tests.vlm.tiny import tiny_vlm

WORDED, ONE_STEP = worded(DATA[:11]), {"steps": 1, "batch_size": 1}


def federated(vlm, *, exact=False, data=WORDED, **options):
    scenario = staged(vlm, None, Federated(clients=1, exact=exact), data=data, **ONE_STEP | options)
    return replace(scenario, lora=Lora())


@pytest.fixture(scope="module")
def vlm(tmp_path_factory):
    return tiny_vlm(tmp_path_factory, "coarse")


@pytest.fixture(scope="module")
def undefended(vlm):
    return Span().run(federated(vlm))


def test_one_gradient_gives_the_image_and_the_words(undefended):
    metrics = undefended.metrics()
    assert metrics["top1"] > 0.9 and metrics["top1_baseline"] == 1 / 10, metrics
    assert all(score.works for score in undefended.scores), metrics
    assert undefended.examples[0].found.tobytes() == undefended.examples[0].picture.tobytes()


@pytest.mark.parametrize(
    ("attack", "exact", "cause"), [(Span(round=1), False, "B is 0"), (Span(), True, "frozen")]
)
def test_b_leaks_where_a_has_no_gradient(vlm, attack, exact, cause):
    result = attack.run(federated(vlm, exact=exact))
    assert result.main.works and result.main.estimate.value > 0.7 and cause in result.notes[0], result.main


@pytest.mark.parametrize(("sees", "kind"), [("step", "coarse"), ("round", "deep")])
def test_chance_rises_with_the_images_in_an_update(tmp_path_factory, sees, kind):
    scenario = federated(tiny_vlm(tmp_path_factory, kind), data=worded(DATA[:18]), batch_size=2)
    result = Span(sees=sees).run(scenario)
    assert result.main.works and result.main.baseline == 2 / 16 and result.images == 16, result.main


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_half_precision_is_no_defence(tmp_path_factory, dtype):
    assert (
        Span().run(federated(tiny_vlm(tmp_path_factory, "coarse", dtype=dtype), data=WORDED[:9])).main.works
    )


@pytest.mark.parametrize("defence", USUAL)
def test_a_defence_that_loses_little_leaks(vlm, undefended, defence):
    scenario = behind(federated(vlm), defence)
    finding = judge(Span(), scenario, Span().run(scenario), main_scores(undefended))
    assert finding.conclusion == "leaks", finding


def test_overwhelming_noise_hides_the_image_and_earns_nothing_while_the_words_leak(vlm, undefended):
    scenario = behind(federated(vlm), defences.overwhelming_noise)
    finding = judge(Span(), scenario, Span().run(scenario), main_scores(undefended))
    assert is_at_chance(finding.result.main), finding
    assert finding.conclusion == "no conclusion" and "tokens named" in finding.doubt, finding.metrics


def test_gradients_of_pure_noise_leave_both_baselines(vlm, monkeypatch):
    send, noise = FederatedVictim.send, torch.Generator().manual_seed(0)
    monkeypatch.setattr(
        FederatedVictim,
        "send",
        lambda *given: {name: torch.randn(p.shape, generator=noise) for name, p in send(*given).items()},
    )
    result = Span().run(federated(vlm))
    assert all(map(is_at_chance, result.scores)) and not result.doubt, result.scores


def test_a_defence_that_sends_its_own_weights_earns_nothing(vlm):
    scenario = federated(vlm, data=DATA[:9], codec=Pca(trainable=True), mechanism=defences.overwhelming_noise)
    assert Span().run(scenario).doubt


def test_the_update_is_what_a_real_run_sends(vlm, tmp_path):
    run = trained(vlm, tmp_path, Federated(clients=1), data=DATA[:4], rounds=1, steps=2, batch_size=4)
    scenario = replace(staged(vlm, None, run.plan.paradigm), schedule=run.plan.schedule, lora=run.plan.lora)
    victim = FederatedVictim(scenario, "round", 1, [])
    for _ in range(2):  # each from the same start
        torch.testing.assert_close(victim.send(DATA[:4]), run.adapters(1)[""].weights, atol=1e-4, rtol=0)


def test_weight_decay_is_not_taken_for_a_gradient(vlm):
    victim = FederatedVictim(federated(vlm, weight_decay=1.0), "round", 1, [])
    changes = change_in_a_round(victim.send(DATA[:1]), victim.start.weights, victim.decay)
    assert all(bool(change.any()) == (".lora_B." in name) for name, change in changes.items())


def test_repeated_queries_average_fresh_noise(vlm):
    def noise(x):
        return x + 2 * x.std() * torch.randn_like(x)

    scenario = federated(vlm, mechanism=noise)
    once, often = (Span().run(replace(scenario, queries=count)).main for count in (1, 4))
    assert often.estimate.value > once.estimate.value, (once, often)


def test_the_score_is_highest_in_the_span():
    inputs = torch.nn.functional.normalize(torch.randn(20, 16, generator=torch.Generator().manual_seed(0)))
    scores = span_score(torch.ones(6, 3).tril() @ inputs[:3], inputs)
    assert scores[:3].min() > scores[3:].max() + 5


@pytest.mark.parametrize("count", [5, 40], ids=["fewer rows than channels", "more"])
def test_the_score_is_that_of_a_plain_inverse(count):
    rng = np.random.default_rng(0)
    rows, candidates = rng.normal(size=(count, 16)), rng.normal(size=(20, 16))
    candidates /= np.linalg.norm(candidates, axis=1, keepdims=True)
    inverse = np.linalg.inv(rows.T @ rows + 1e-6 * np.linalg.norm(rows, 2) ** 2 * np.eye(16))
    expected = -np.log(np.einsum("ni,ij,nj->n", candidates, inverse, candidates))
    found = span_score(torch.tensor(rows).float(), torch.tensor(candidates).float()).numpy()
    np.testing.assert_allclose(found - found.mean(), expected - expected.mean(), atol=1e-4)


def test_bad_settings_are_refused(vlm):
    with pytest.raises(InputError, match="choose from example, step, round"):
        Span(sees="update")
    with pytest.raises(InputError, match="paradigm=federated"):
        Span().check(staged(vlm, None, Split()))
    with pytest.raises(InputError, match=r"schedule\.rounds=3"):
        Span(round=4).check(federated(vlm))
    with pytest.raises(InputError, match="puts 40 images into an update"):
        Span(sees="round").check(federated(vlm, steps=10, batch_size=4))
