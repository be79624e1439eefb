import math

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

import bodhi_exp
from bodhi_exp.assessors.auditor import AuditSettings
from bodhi_exp.audit.auditor import Auditor
from bodhi_exp.audit.conditions import conditions
from bodhi_exp.audit.features import observations
from bodhi_exp.core.intervals import binomial_interval
from bodhi_exp.data.pairs import pair_layers
from bodhi_exp.mechanisms.noise import Noise, NoNoise

FAMILIES = ["laplace", "gaussian"]


def draw(rng, family, shape):
    return rng.laplace(size=shape) if family == "laplace" else rng.standard_normal(shape)


def judge(clean, observed, mechanism=None, sensitive=None, **declared):
    """Run the residual checks alone."""
    auditor = Auditor(Noise(**{"epsilon": 1, **declared}), AuditSettings(), 0)
    for observation in observations(pair_layers(clean, observed, sensitive), mechanism or NoNoise(), 0):
        auditor.add(observation)
    return auditor.judgement()


@pytest.mark.parametrize("family", FAMILIES)
def test_correct_noise_is_rarely_flagged_and_its_interval_covers(family):
    rng, results = np.random.default_rng(0), []
    for trial in range(200):
        clean = 5 * rng.standard_normal((1 + trial % 4, 30, 24))
        dtype = [torch.float32, torch.float16, torch.bfloat16][trial % 3]
        pair = (list(torch.from_numpy(x).to(dtype)) for x in (clean, clean + draw(rng, family, clean.shape)))
        results.append(judge(*pair, family=family))
    assert sum(result.verdict != "consistent" for result in results) <= 10
    assert binomial_interval(sum(r.interval[0] <= 1 <= r.interval[1] for r in results), 200)[1] >= 0.95


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize(("mean", "spread"), [(0, 30), (100, 1), (127.7, 0.1), (200, 5)])
def test_rounding_is_no_fault_in_a_million_values(family, mean, spread):
    rng = np.random.default_rng(0)
    clean = torch.from_numpy(mean + spread * rng.standard_normal((4000, 256)))
    observed = (clean + torch.from_numpy(draw(rng, family, clean.shape))).bfloat16()
    assert judge(clean.bfloat16(), observed, family=family).verdict == "consistent"
    assert judge(clean.float(), observed.float(), family=family).verdict == "consistent"  # saved wider


def test_rounding_that_erases_the_noise_is_a_fault():
    rng = np.random.default_rng(0)
    clean = torch.from_numpy(1000 + rng.standard_normal((200, 50))).bfloat16()
    result = bodhi_exp.audit_features(
        clean, clean + torch.from_numpy(rng.laplace(size=(200, 50))).bfloat16(), 1
    )
    assert result.verdict == "under_noised" and "bfloat16 erases" in result.findings[0]


def test_a_declared_precision_covers_rounding_that_cannot_be_seen():
    rng = np.random.default_rng(0)
    clean = torch.from_numpy(100 + rng.standard_normal((2000, 200)))
    pair = clean.bfloat16(), clean + torch.from_numpy(rng.standard_normal(clean.shape))
    options = {"family": "gaussian", "replicates": 0}
    assert bodhi_exp.audit_features(*pair, 1, **options).flagged
    assert bodhi_exp.audit_features(*pair, 1, precision=torch.bfloat16, **options).verdict == "consistent"


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize(
    ("condition", "verdict", "words"),
    [
        ("5% too little", "under_noised", "Scale"),
        ("wrong family", "mismatch", "Shape"),
        ("truncated", "mismatch", "truncated"),
        ("skipped clip", "mismatch", "clip skipped"),
        ("skipped layer", "under_noised", "no noise at all in layer 3"),
        ("partial coverage", "under_noised", "got no noise"),
        ("reused seed", "mismatch", "seed reused"),
        ("broadcast", "mismatch", "broadcast over channels"),
    ],
)
def test_each_fault_is_caught_and_named(family, condition, verdict, words):
    clean = list(np.random.default_rng(0).standard_normal((4, 100, 50)))
    declared = {"family": family, "epsilon": 1, "clip_norm": 3}
    result = judge(clean, None, conditions(Noise(**declared))[condition], **declared)
    assert result.verdict == verdict and words in " ".join(result.findings)
    assert result.reliable == (words == "Scale")


def changed(noise, where, value):
    noise[where] = value
    return noise


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize(
    ("fault", "verdict", "words"),
    [
        (lambda u, x: changed(u, 7, 0), "under_noised", "vector 7 "),
        (lambda u, x: changed(u, 7, u[7] / 2), "under_noised", "vector 7 "),
        (lambda u, x: changed(u, np.s_[:, 50], 0), "under_noised", "channel 50 "),
        (lambda u, x: changed(u, np.s_[:, 50], u[:, 50] / 2), "under_noised", "channel 50 "),
        (lambda u, x: changed(u, 70, u[3]), "mismatch", "vector 70"),
        (lambda u, x: changed(u, 70, -u[3]), "mismatch", "vector 70"),
        (lambda u, x: changed(u, np.s_[:, 150], u[:, 30]), "mismatch", "channels 30 and 150"),
        (lambda u, x: changed(u, 5, abs(u[5])), "mismatch", "vector 5 "),
        (lambda u, x: u + 0.07, "mismatch", "mean"),
        (lambda u, x: u - 0.1 * x, "mismatch", "falls with the features"),
        (lambda u, x: u - u.mean(axis=1, keepdims=True), "mismatch", "sums to zero"),
        (lambda u, x: 17 * u / np.linalg.norm(u, axis=1, keepdims=True), "mismatch", "same norm"),
        (lambda u, x: u / 200, "under_noised", "Scale"),
        (lambda u, x: 0 * u, "under_noised", "no noise at all"),
        (lambda u, x: 2 * u, "over_noised", "too much"),
    ],
)
def test_faults_that_no_mechanism_lists_are_caught_and_located(family, fault, verdict, words):
    rng = np.random.default_rng(1)
    clean = rng.standard_normal((100, 200))
    result = judge(clean, clean + fault(draw(rng, family, clean.shape), clean), family=family)
    assert result.verdict == verdict and words in " ".join(result.findings)


def test_one_weak_layer_is_named_and_is_no_mismatch():
    rng = np.random.default_rng(0)
    clean = {name: rng.standard_normal((100, 50)) for name in "abc"}
    observed = {name: clean[name] + rng.laplace(0, 0.5 if name == "b" else 1, (100, 50)) for name in "cba"}
    result = bodhi_exp.audit_features(clean, observed, 1, replicates=0)
    assert result.verdict == "under_noised" and result.layers.failed_checks.tolist() == ["", "scale", ""]


def test_a_seed_reused_between_two_images_is_found():
    rng = np.random.default_rng(0)
    clean, noise = rng.standard_normal((50, 40, 16)), rng.laplace(size=(50, 40, 16))
    assert "of image 44" in judge(clean, clean + changed(noise, 44, noise[9])).findings[0]


def test_a_seed_reused_by_every_image_is_not_blamed_on_neighbours():
    rng = np.random.default_rng(0)
    clean = rng.standard_normal((500, 10, 32))
    (finding, *_) = judge(clean, clean + rng.laplace(size=(10, 32))).findings
    assert "seed reused" in finding


def test_the_figures_equal_their_definitions():
    rng = np.random.default_rng(0)
    clean, mask = 1e4 + rng.standard_normal((300, 8)), np.arange(300) % 3 == 0
    observed = clean + mask[:, None] * rng.laplace(0, 4, clean.shape)
    result, sizes = bodhi_exp.audit_features(clean, observed, 0.5, c=2, sensitive=mask), abs(observed - clean)
    assert result.epsilon_hat == pytest.approx(2 / sizes[mask].mean())
    assert result.epsilon_interval == pytest.approx(
        2 * stats.gamma(800).ppf([0.025, 0.975]) / sizes.sum(), rel=1e-5
    )
    assert result.metrics["deviation"] == pytest.approx(sizes[mask].mean())
    assert result.metrics["rmse"] == pytest.approx(math.sqrt((sizes**2).mean()))
    spread = math.sqrt(clean[mask].var(axis=0).mean())
    assert result.metrics["noise_to_feature"] == pytest.approx(math.sqrt((sizes[mask] ** 2).mean()) / spread)


def test_a_correct_analytic_pipeline_passes_and_one_without_the_clip_does_not():
    rng = np.random.default_rng(0)
    clean = 3 * rng.standard_normal((20, 50, 32))
    declared = {"family": "gaussian", "epsilon": 4, "delta": 1e-5, "clip_norm": 1, "calibration": "analytic"}
    noise = Noise(**declared).noise_scale * rng.standard_normal(clean.shape)
    good = bodhi_exp.audit_features(
        clean, clean / np.linalg.norm(clean, axis=2, keepdims=True) + noise, **declared
    )
    assert good.verdict == "consistent" and good.epsilon_interval[0] < 4 < good.epsilon_interval[1]
    assert good.metrics["epsilon_per_image"] == Noise(**declared).epsilon_per_image(50)
    assert bodhi_exp.audit_features(clean, clean + noise, **declared).findings[0].startswith("Clipping")


@given(st.integers(0, 99), st.sampled_from([1e-4, 1.0, 1e5]), st.sampled_from(FAMILIES))
def test_the_estimate_ignores_order_and_units(seed, factor, family):
    rng = np.random.default_rng(seed)
    clean, order = rng.standard_normal((60, 20)), rng.permutation(60)
    observed = clean + 0.7 * draw(rng, family, clean.shape)
    first = judge(clean, observed, family=family)
    second = judge(factor * clean[order], factor * observed[order], family=family, scale=factor)
    power = {"laplace": 1, "gaussian": 2}[family]
    likeliest = np.mean(np.abs(observed - clean) ** power) ** (1 / power)
    assert first.verdict != "consistent" != second.verdict
    assert second.ratio == pytest.approx(first.ratio, rel=1e-5) and first.ratio == pytest.approx(
        likeliest, rel=1e-5
    )


@given(st.integers(1, 6), st.integers(1, 4), st.sampled_from([0.0, 1.0]), st.booleans())
def test_tiny_constant_or_empty_input_has_a_defined_verdict(n, dim, scale, marked):
    clean = np.ones((n, dim), dtype=np.float32)
    observed = clean + scale * np.random.default_rng(n).laplace(size=clean.shape)
    result = bodhi_exp.audit_features(clean, observed, 1, sensitive=np.full(n, marked), replicates=3)
    assert result.verdict == (
        "inconclusive" if not marked else "under_noised" if not scale else result.verdict
    )
    assert result.verdict in ("consistent", "inconclusive", "under_noised", "over_noised", "mismatch")
    assert (result.bas is None) == (n < 4 or not marked)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"observed": {"late": np.full((5, 3), np.inf)}}, "Layer late of observed holds NaN"),
        ({"observed": {"late": np.zeros((4, 3))}}, r"Layer late is \(5, 3\)"),
        ({"observed": {"early": np.zeros((5, 3))}}, "early"),
        ({"sensitive": {"late": np.arange(5)}}, "not boolean"),
        ({"sensitive": {"late": np.ones(4, dtype=bool)}}, "Layer late of sensitive"),
        ({"epsilon": 0, "family": "normal"}, r"(?s)family=normal.*epsilon=0"),
        ({"calibration": "analytic"}, "needs clip_norm"),
        ({"alpha": 5}, "alpha=5"),
        ({"precision": "half"}, "precision=half"),
    ],
)
def test_bad_arguments_are_named(change, message):
    layers = {"late": np.zeros((5, 3))}
    with pytest.raises(ValueError, match=message):
        bodhi_exp.audit_features(**{"clean": layers, "observed": layers, **change})


@pytest.mark.gpu
def test_features_on_a_gpu_get_the_same_result():
    rng = np.random.default_rng(0)
    clean = torch.from_numpy(rng.standard_normal((300, 64))).float()
    observed = clean + torch.from_numpy(rng.laplace(0, 0.8, clean.shape)).float()
    here, there = (bodhi_exp.audit_features(clean.to(d), observed.to(d), 1) for d in ("cpu", "cuda"))
    assert (here.verdict, here.epsilon_hat, here.bas_p_value) == (
        there.verdict,
        there.epsilon_hat,
        there.bas_p_value,
    )
