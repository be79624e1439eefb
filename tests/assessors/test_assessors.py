import math

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats
from sklearn.metrics.pairwise import rbf_kernel

import bodhi_exp
from bodhi_exp.assessors import baselines, distances
from bodhi_exp.assessors.auditor import AuditSettings
from bodhi_exp.assessors.base import Assessor
from bodhi_exp.assessors.common_space import CommonSpace
from bodhi_exp.assessors.empa import Empa, matched_parameters, max_statistic_p
from bodhi_exp.audit.auditor import Auditor
from bodhi_exp.audit.features import observations
from bodhi_exp.audit.simulated import invert_ladder
from bodhi_exp.data.pairs import pair_layers
from bodhi_exp.mechanisms.noise import Noise, NoNoise
from bodhi_exp.mixture.em import Mixture

CALIBRATED = [
    Empa(), Empa(covariance="full", common_dim=4), Empa(common_dim=None), baselines.ChiSquare(),
    baselines.KlDivergence(), baselines.Mmd(), baselines.Rmse(), baselines.Wasserstein(), baselines.NoiseMle(),
    baselines.MomentReg(),
]  # fmt: skip


def evidence(factor, seed=0, replicates=39, shape=(2, 300, 24), share=0.7):
    rng = np.random.default_rng(seed)
    clean, masks = rng.standard_normal(shape), rng.random(shape[:2]) < share
    observed = clean + masks[..., None] * rng.laplace(0, 2 * factor, shape)
    auditor = Auditor(Noise(epsilon=0.5), AuditSettings(replicates=replicates), seed)
    for observation in observations(pair_layers(list(clean), list(observed), list(masks)), NoNoise(), 0):
        auditor.add(observation)
    return auditor.evidence(torch.device("cpu"))


def p_value(assessment):
    (value,) = (value for name, value in assessment.metrics.items() if name.endswith("_p_value"))
    return value


@pytest.mark.parametrize("assessor", CALIBRATED, ids=repr)
def test_contract(assessor):
    assert isinstance(assessor, Assessor)
    assert assessor.assess(evidence(1)).metrics == assessor.assess(evidence(1)).metrics
    assert p_value(assessor.assess(evidence(0.5))) <= 0.05
    assert math.isnan(p_value(assessor.assess(evidence(1, replicates=0))))


@pytest.mark.parametrize("assessor", [Empa(components=2), baselines.Wasserstein()], ids=repr)
def test_p_values_are_uniform_under_correct_noise(assessor):
    values = np.array([p_value(assessor.assess(evidence(1, seed, 19, (2, 40, 40)))) for seed in range(120)])
    assert stats.binomtest(int((values <= 0.1).sum()), 120, 0.1).pvalue > 0.01
    assert 0.42 < values.mean() < 0.65


def test_empa_catches_ten_percent_too_little():
    for seed in range(5):
        rng = np.random.default_rng(seed)
        clean = rng.standard_normal((512, 384))
        observed = clean + 0.9 * rng.standard_normal(clean.shape)
        assert bodhi_exp.audit_features(clean, observed, 1, family="gaussian", seed=seed).bas_p_value <= 0.05


@pytest.mark.parametrize(
    ("assessor", "tolerance"), [(baselines.NoiseMle(), 0.03), (baselines.MomentReg(), 0.15)]
)
def test_estimators_find_a_budget_that_they_were_not_told(assessor, tolerance):
    assert assessor.assess(evidence(4)).metrics[assessor.name] == pytest.approx(0.125, rel=tolerance)


def test_components_are_matched_before_they_are_compared():
    parts = torch.tensor([[0.2, 0.8]]), torch.tensor([[[0.0], [5]]]), torch.tensor([[[1.0], [2]]])
    first, swapped = Mixture(*parts, *[None] * 4), Mixture(*(part.flip(1) for part in parts), *[None] * 4)
    assert torch.equal(matched_parameters(swapped, first)[0], matched_parameters(first, None)[0])
    # Each component gives its weight, its mean and its variance.
    for target, row in ((first, [0.2, 0, 1, 0.8, 5, 2]), (None, [0.8, 5, 2, 0.2, 0, 1])):
        psi, weights = matched_parameters(swapped, target)
        np.testing.assert_allclose(psi, [row], rtol=1e-6)
        np.testing.assert_allclose(weights, [row[::3]], rtol=1e-6)


def test_every_row_gets_a_different_rank_so_the_test_is_exact():
    table = torch.randn(20, 3, 3, dtype=torch.float64, generator=torch.Generator().manual_seed(0))
    values = sorted(max_statistic_p(table.roll(-row, dims=0))[0] for row in range(20))
    assert values == pytest.approx(np.arange(1, 21) / 20)


def test_the_common_space_is_orthonormal_and_uses_every_channel():
    matrix = CommonSpace(50, 16, seed=0).project(torch.eye(50))
    torch.testing.assert_close(matrix.T @ matrix, torch.eye(16))
    assert (matrix != 0).sum(dim=1).tolist() == [1] * 50


@given(st.integers(0, 99), st.sampled_from([0.01, 1, 30, 1e4]))
def test_distances_equal_their_definitions(seed, scale):
    rng = np.random.default_rng(seed)
    x = rng.standard_normal(200)
    y = x + scale * rng.laplace(size=200)
    kernel = [rbf_kernel(a[:, None], b[:, None], gamma=1).mean() for a, b in ((x, x), (y, y), (x, y))]
    assert distances.mmd(x, y) == pytest.approx(kernel[0] + kernel[1] - 2 * kernel[2], abs=1e-7)
    assert distances.wasserstein(x, y) == pytest.approx(stats.wasserstein_distance(x, y))
    edges = np.histogram_bin_edges([x, y], 20)
    expected, observed = (np.histogram(values, edges)[0] / 200 + 1e-10 for values in (x, y))
    assert distances.kl_divergence(x, y) == pytest.approx(stats.entropy(observed, expected), abs=1e-6)
    assert distances.chi_square(x, y) == pytest.approx(
        stats.chisquare(observed, expected).statistic, rel=1e-5
    )


def test_a_ladder_is_read_only_where_it_rises():
    ladder = {0.5: 1.0, 1.0: 4.0, 2.0: 16.0, 4.0: 16.01}
    assert invert_ladder(9, ladder) == pytest.approx(1.5)
    assert math.isnan(invert_ladder(16.005, ladder)) and math.isnan(invert_ladder(0.5, ladder))
