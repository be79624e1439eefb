from itertools import pairwise

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy import special, stats
from sklearn.mixture import GaussianMixture

import bodhi_exp
from bodhi_exp.mixture.covariances import COVARIANCES
from bodhi_exp.mixture.em import Em
from bodhi_exp.mixture.products import CompiledStatistics


def blobs(seed, n=300, dim=5, distance=2):
    rng = np.random.default_rng(seed)
    return distance * rng.standard_normal((3, dim))[rng.integers(3, size=n)] + rng.standard_normal((n, dim))


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
@pytest.mark.parametrize(
    ("kind", "dim", "distance"), [("diagonal", 5, 2), ("diagonal", 500, 0.3), ("full", 5, 2)]
)
def test_em_agrees_with_scikit_learn_from_the_same_start(kind, dim, distance):
    x, weights = blobs(0, 600, dim, distance), np.array([0.2, 0.3, 0.5])
    means, spreads = x[:3] / 4, np.ones((3, dim)) if kind == "diagonal" else np.stack([np.eye(dim)] * 3)
    start = {"weights_init": weights, "means_init": means, "precisions_init": spreads}
    theirs = GaussianMixture(3, covariance_type=kind[:4], max_iter=12, tol=0, reg_covar=0, **start).fit(x)
    own_start = tuple(torch.from_numpy(part)[None] for part in (weights, means, spreads))
    ours = Em(3, 12, 0, COVARIANCES[kind]).fit(torch.from_numpy(x)[None], start=own_start)
    for found, expected in zip(
        ours.parts(), (theirs.weights_, theirs.means_, theirs.covariances_, theirs.score(x)), strict=False
    ):
        np.testing.assert_allclose(found[0], expected, atol=1e-7)


@given(st.integers(0, 99), st.integers(1, 5))
def test_the_likelihood_never_falls_and_is_the_returned_models(seed, components):
    x = blobs(seed, 60)
    fits = [bodhi_exp.fit_mixture(x, components, max_iter=steps, tol=0, seed=seed) for steps in range(1, 7)]
    assert all(after.log_likelihood >= before.log_likelihood - 1e-7 for before, after in pairwise(fits))
    densities = stats.norm.logpdf(x[:, None], fits[-1].means, np.sqrt(fits[-1].variances)).sum(axis=2)
    assert fits[-1].log_likelihood == pytest.approx(
        special.logsumexp(densities, axis=1, b=fits[-1].weights).mean()
    )


@given(st.integers(0, 99), st.sampled_from([1e-6, 3.0, 1e6]))
def test_a_fit_scales_with_its_data_and_ignores_its_batch(seed, factor):
    batch = np.stack([blobs(seed + n) for n in range(4)]).reshape(2, 2, 300, 5)
    together, alone = bodhi_exp.fit_mixture(batch, 3), bodhi_exp.fit_mixture(factor * batch[1, 0], 3)
    np.testing.assert_allclose(alone.means / factor, together.means[1, 0], atol=1e-6)
    np.testing.assert_allclose(alone.variances / factor**2, together.variances[1, 0], rtol=1e-5)


def test_variances_are_right_in_float32_for_large_means_and_distant_components():
    rng = np.random.default_rng(0)
    x = (1e4 + 0.05 * rng.standard_normal((2000, 3)) + 200 * (np.arange(2000) % 2)[:, None]).astype(
        np.float32
    )
    fit = bodhi_exp.fit_mixture(x, 2)
    np.testing.assert_allclose(fit.variances, 0.05**2, rtol=0.15)
    np.testing.assert_allclose(np.sort(fit.means[:, 0]), [1e4, 1e4 + 200], atol=0.01)


def test_constant_columns_and_duplicates_give_a_defined_fit_that_reports_collapse():
    fit = bodhi_exp.fit_mixture(torch.tensor([[0.1, 5.0]] * 10 + [[0.1, 7.0]]), 3)
    assert all(part.isfinite().all() for part in fit.parts()) and fit.collapsed and (fit.variances > 0).all()
    assert not bodhi_exp.fit_mixture(blobs(0), 3, max_iter=1, tol=1e-12).converged


@pytest.mark.parametrize("options", [{"components": 0}, {"components": 301}, {"max_iter": 0}, {"tol": -1}])
def test_bad_arguments_are_named(options):
    with pytest.raises(ValueError, match=next(iter(options))):
        bodhi_exp.fit_mixture(blobs(0), **options)


@pytest.mark.parametrize("kind", COVARIANCES)
def test_the_tensor_path_that_a_gpu_takes_gives_the_same_fits(kind, monkeypatch):
    distant = blobs(1) + 1e4 * (np.arange(300) % 2)[:, None]  # needs double precision
    x, em = (
        torch.from_numpy(np.stack([blobs(0), distant, blobs(2)])).float(),
        Em(3, covariance=COVARIANCES[kind]),
    )
    expected = em.fit(x)
    monkeypatch.setattr("bodhi_exp.mixture.em._for_speed", lambda values: values)
    torch.testing.assert_close(em.fit(x).parts(), expected.parts(), atol=1e-3, rtol=1e-3)


@pytest.mark.gpu
@pytest.mark.parametrize("kind", COVARIANCES)
def test_a_gpu_gives_the_same_fit(kind):
    x, em = torch.from_numpy(blobs(0))[None], Em(3, 10, 0, COVARIANCES[kind])
    torch.testing.assert_close(em.fit(x.cuda()).means.cpu(), em.fit(x).means)


@given(st.integers(1, 9), st.integers(1, 43), st.integers(64, 75), st.sampled_from([0.1, 3.0]))
def test_the_compiled_step_is_the_textbook_one(components, n, dim, spread):
    rng = np.random.default_rng(n)
    x, coefficients, offsets = (
        rng.standard_normal(shape, np.float32)
        for shape in [(2, n, dim), (2, components, 2 * dim), (2, components)]
    )
    statistics = np.concatenate([x, x**2], axis=2).astype(np.float64)
    logits = spread * coefficients @ statistics.mT + offsets[..., None]
    weights = special.softmax(logits, axis=1)
    expected = weights.sum(axis=2), weights @ statistics, special.logsumexp(logits, axis=1).mean(axis=1)
    for found, right in zip(
        CompiledStatistics(x).expect(spread * coefficients, offsets), expected, strict=True
    ):
        np.testing.assert_allclose(found, right, rtol=1e-4, atol=1e-4 * spread / 0.1)


@pytest.mark.parametrize("components", [1, 3, 4])
def test_wide_fits_in_single_precision_are_those_in_double(components):
    x = np.stack([blobs(seed, 203, 70, 0.5) for seed in range(3)])
    single, double = (
        bodhi_exp.fit_mixture(x.astype(kind), components, 15, 0) for kind in (np.float32, np.float64)
    )
    for found, expected in zip(single.parts()[:4], double.parts(), strict=False):
        np.testing.assert_allclose(found, expected, atol=2e-3)
