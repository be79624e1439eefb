from dataclasses import replace

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from sklearn import metrics
from sklearn.linear_model import Ridge

from benchmarks.coverage import trial
from bodhi_exp.attacks.inversion import Inversion
from bodhi_exp.attacks.messages.received import Received
from bodhi_exp.attacks.messages.replay import replaying
from bodhi_exp.attacks.pixels.decoder import Decoder, to_patches
from bodhi_exp.attacks.pixels.reconstruction import Fold
from bodhi_exp.attacks.pixels.scorer import Scorer
from bodhi_exp.attacks.probing.kernels import linear_kernel
from bodhi_exp.attacks.probing.probe import Classifier
from bodhi_exp.attacks.scoring.conclusion import conclude
from bodhi_exp.attacks.scoring.scores import Score, beside_partners, classification, hit_rate
from bodhi_exp.client.stages import Stages
from bodhi_exp.client.vlm_pipeline import VlmPipeline
from bodhi_exp.core.intervals import Estimate, clustered_rate
from bodhi_exp.core.linear import PENALTIES, ridge
from bodhi_exp.data.recording import ServerRecording
from bodhi_exp.mechanisms.noise import Noise
from bodhi_exp.pruning.baselines import Random
from bodhi_exp.training.paradigms import Split
from tests.attacks.test_controls import DATA, staged
from tests.training.small import trained


@given(st.integers(2, 4), st.integers(0, 999))
def test_figures_are_scikit_learns(classes, seed):
    rng = np.random.default_rng(seed)
    labels = np.arange(240) % classes
    scores = (rng.random((240, classes)) + 0.3 * np.eye(classes)[labels]).round(1)  # with ties
    found = {score.name: score.estimate.value for score in classification(labels, scores, range(240))}
    ranked = range(classes) if classes > 2 else [1]
    assert found["auc"] == pytest.approx(
        np.mean([metrics.roc_auc_score(labels == c, scores[:, c]) for c in ranked])
    )
    assert found["balanced_accuracy"] == pytest.approx(
        metrics.balanced_accuracy_score(labels, scores.argmax(1))
    )
    curves = [metrics.roc_curve(labels == c, scores[:, c], drop_intermediate=False) for c in ranked]
    for name, rate in {"tpr_at_10": 0.1, "tpr_at_1": 0.01}.items():
        assert found[name] == pytest.approx(
            np.mean([tpr[fpr <= rate + 1e-12].max() for fpr, tpr, _ in curves])
        )


def test_noise_is_rarely_called_a_leak_though_questions_share_images():
    rng, labels, alarms = np.random.default_rng(0), np.repeat(np.arange(40) % 2, 5), 0
    for _ in range(150):
        scores = np.repeat(rng.random((40, 2)), 5, axis=0)
        alarms += classification(labels, scores, np.repeat(np.arange(40), 5))[0].works
    assert alarms <= 9


def test_a_tiny_sample_proves_nothing_and_resolves_no_low_rate():
    scores = classification([0, 0, 1, 1], np.eye(2)[[0, 0, 1, 1]], range(4))
    assert [score.name for score in scores] == ["auc", "balanced_accuracy"]
    assert scores[0].estimate.value == 1 and not scores[0].works
    assert not hit_rate("top1", [True, False], 0.25).works and hit_rate("top1", [True] * 5, 0.25).works


@pytest.mark.parametrize("width", [30, 90])
def test_ridge_takes_the_penalty_that_a_plain_search_does(width):
    rng = np.random.default_rng(0)
    x = rng.normal(size=(60, width))
    y, held = x @ rng.normal(size=(width, 4)) + 8 * rng.normal(size=(60, 4)), np.arange(60) % 4 == 0
    models = [Ridge(60 * float(penalty), fit_intercept=False) for penalty in PENALTIES]
    best = min(
        models, key=lambda m: metrics.mean_squared_error(y[held], m.fit(x[~held], y[~held]).predict(x[held]))
    )
    found = ridge(torch.tensor(x).float(), torch.tensor(y).float(), torch.tensor(held))
    np.testing.assert_allclose(found, best.fit(x, y).coef_.T, atol=1e-3)


def test_psnr_inside_a_region_counts_only_its_pixels(vlm, tmp_path):
    attack, victim = Inversion(side=64), DATA[1]
    truth, region = attack.pixels([victim])[0], torch.from_numpy(victim.photo.mask(["person"]))
    scorer = Scorer(attack, staged(vlm, tmp_path))
    fold, guess = Fold([victim], DATA[2:3], DATA[2:3], []), truth + torch.where(region, 0.1, 0.01)
    scorer.add_fold(fold, [guess], [Received(truth, None, (8, 8))], padded=False)
    found = scorer.result().metrics()
    assert found["psnr_region"] == pytest.approx(20, abs=1e-3)
    error = (truth - attack.pixels(fold.public)[0]).square().mean().item()
    assert found["psnr_baseline"] == pytest.approx(-10 * np.log10(error), abs=1e-3)
    assert found["psnr"] == pytest.approx(-10 * np.log10(0.25 * 0.01 + 0.75 * 1e-4), abs=1e-3)


@given(st.integers(2, 6), st.integers(0, 99))
def test_every_image_is_a_victim_once_and_never_public_then(vlm, folds, seed):
    data = [replace(q, text=text) for q in DATA[:13] for text in "ab"]
    splits = list(
        replace(staged(vlm, None, data=data), folds=folds, pipeline=VlmPipeline(vlm, seed=seed)).splits(data)
    )
    assert sorted(q.id + q.text for _, victims in splits for q in victims) == sorted(
        q.id + q.text for q in data
    )
    assert all(not {q.content for q in public} & {q.content for q in victims} for public, victims in splits)


def test_the_decoder_finds_positions_that_the_tokens_carry():
    images, generator = Inversion(side=16).pixels(DATA), torch.Generator().manual_seed(0)
    tokens = torch.cat([to_patches(images, (4, 4), 4), torch.eye(16).expand(60, -1, -1)], dim=2)
    cells = [torch.randperm(16, generator=generator)[:8].sort().values for _ in tokens]
    sent = [Received(values[kept], kept, (4, 4)) for values, kept in zip(tokens, cells, strict=True)]
    decoder = Decoder(sent[1:], images[1:], steps=1, device=torch.device("cpu"))
    assert torch.equal(guess := decoder(replace(sent[0], cells=None)), decoder(sent[0]))
    assert to_patches((guess - images[0])[None], (4, 4), 4)[0, cells[0]].abs().max() < 0.05


def test_a_wide_interval_earns_a_defence_no_credit():
    def score(*lead):
        return Score("psnr", Estimate(*lead), 0, Estimate(*lead), 0.5)

    works = score(2, 0.6, 3.4)
    assert (
        conclude(score(2.5, 0.3, 4.7), works)
        == conclude(score(0, -1, 1), score(1, 0.4, 2))
        == "no conclusion"
    )
    assert conclude(score(0, -1, 1), works) == "not detected" and conclude(works, None) == "leaks"


def test_nor_does_one_that_is_undefined():
    undefended = Score("score", Estimate(2, 1, 3), 0, Estimate(2, 1, 3))
    assert conclude(beside_partners("score", [1, 2], [2, 1], [0, 0]), undefended) == "no conclusion"


def test_a_score_above_chance_earns_no_credit_for_failing_to_beat_a_rival():
    undefended = Score("auc", Estimate(0.92, 0.87, 0.96), 0.5, Estimate(0.37, 0.26, 0.48))
    above = Score("auc", Estimate(0.65, 0.53, 0.76), 0.5, Estimate(0.1, -0.05, 0.25))
    at_chance = Score("auc", Estimate(0.53, 0.41, 0.64), 0.5, Estimate(-0.02, -0.17, 0.13))
    assert [conclude(score, undefended) for score in (above, at_chance)] == ["no conclusion", "not detected"]


def test_a_replay_averages_the_noise_of_repeated_messages(vlm, tmp_path):
    noise, policy = Noise(family="gaussian", scale=0.1), Random()
    options = {"policy": policy, "data": DATA[:4], "record": True, "steps": 8, "learning_rate": 1e-12}
    trained(
        vlm, tmp_path, Split(clients=1), stages=Stages(noise, noise_at="cut"), **options
    )  # each is sent 16 times
    scenario = staged(vlm, tmp_path, Split(), noise, policy=policy, place="cut", data=DATA[:8])
    replayed = replaying(scenario, ServerRecording(str(tmp_path)))
    assert set(replayed.recorded) == {question.content for question in DATA[:4]}
    (sent,), (clean,) = (
        replayed.intercept(DATA[:1]),
        staged(vlm, tmp_path, Split(), policy=policy).overheard(DATA[:1]),
    )
    assert torch.equal(sent.cells, clean.cells) and (sent.values - clean.values).std() == pytest.approx(
        0.025, rel=0.1
    )


def test_intervals_hold_when_there_is_nothing_to_find():
    """The benchmark has enough trials to show 93%. These are enough to refuse 86%, which unwidened intervals give."""
    trials = [trial(seed, ["attribute", "membership", "probe"]) for seed in range(120)]
    for name in trials[0]:
        assert sum(one[name] for one in trials) >= 0.93 * len(trials), name


def test_a_rate_of_nothing_or_of_everything_keeps_its_doubt():
    images = [0, 0, 1, 2, 3, 4, 5]
    assert clustered_rate([0] * 7, images) == pytest.approx((0, 0, 1 - 0.025 ** (1 / 6)))
    assert clustered_rate([1] * 7, images) == pytest.approx((1, 0.025 ** (1 / 6), 1))


@pytest.mark.parametrize("sizes", [[2] * 60, [50, 50, 5]], ids=["many small classes", "one rare class"])
def test_a_perfect_classifier_works_however_its_classes_are_filled(sizes):
    labels = np.repeat(np.arange(len(sizes)), sizes)
    _, balanced = scores = classification(labels, np.eye(len(sizes))[labels], range(len(labels)))[:2]
    assert balanced.works and all(score.estimate.value == 1 > score.estimate.low for score in scores)


def test_most_of_the_victims_found_among_few_is_no_success_of_the_defence():
    assert (
        conclude(hit_rate("top1", [True] * 3 + [False], 0.25), hit_rate("top1", [True] * 4, 0.25))
        == "no conclusion"
    )


def test_a_kernel_that_fits_the_public_labels_by_luck_does_not_displace_a_sound_one():
    torch.manual_seed(0)
    labels, clusters = torch.arange(256) % 2, list(map(str, range(64)))
    sound = linear_kernel(torch.randn(256, 24) + 0.45 * labels[:, None], 64)
    masks = (torch.rand(256, 64) < torch.rand(64)).float()
    # Deal the masks to the public images in the luckiest of many orders.
    inverse = torch.linalg.inv(linear_kernel(masks, 64)[:64] + 100 + 0.03 * torch.eye(64))
    orders = torch.rand(20000, 64).argsort(dim=1)
    errors = (labels[orders].double() @ inverse / inverse.diag()).square().sum(dim=1)
    masks[orders[errors.argmin()]] = masks[:64].clone()
    classifier = Classifier(iter([sound, linear_kernel(masks, 64)]), clusters)
    scores = classifier(torch.nn.functional.one_hot(labels[:64])[None].float())[0, :, 1]
    assert metrics.roc_auc_score(labels[64:], scores) > 0.8
