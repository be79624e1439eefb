import math

import numpy as np
import pytest
import torch
from PIL import Image
from scipy import stats

from bodhi_exp.audit.conditions import conditions
from bodhi_exp.core.streams import stream
from bodhi_exp.mechanisms.base import Mechanism, Site
from bodhi_exp.mechanisms.families import FAMILIES
from bodhi_exp.mechanisms.noise import Noise, NoNoise
from bodhi_exp.mechanisms.pixels import perturb

LAWS = {"laplace": stats.laplace, "gaussian": stats.norm}


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float64])
@pytest.mark.parametrize(
    "mechanism", [NoNoise(), *conditions(Noise(clip_norm=5)).values()], ids=lambda m: type(m).__name__
)
def test_contract(mechanism, dtype):
    values, site = torch.ones(30, 7, dtype=dtype), Site(0, "a", 0, 2)
    noised = mechanism.apply(values, site)
    assert isinstance(mechanism, Mechanism) and (noised.shape, noised.dtype) == (values.shape, dtype)
    assert torch.equal(noised, mechanism.apply(values, site)) and (values == 1).all()
    assert isinstance(mechanism, NoNoise) or not torch.equal(
        noised, mechanism.apply(values, Site(1, "a", 0, 2))
    )
    assert mechanism.apply(values[:0], site).shape == (0, 7)


@pytest.mark.parametrize("family", LAWS)
def test_the_noise_has_the_declared_law(family):
    noise = Noise(family=family, epsilon=0.5, c=3).apply(torch.zeros(500, 200), Site(0, "a"))
    assert stats.kstest(noise.flatten(), LAWS[family](scale=6).cdf).pvalue > 0.01


@pytest.mark.parametrize("family", LAWS)
def test_sums_are_drawn_as_if_term_by_term(family):
    direct = FAMILIES[family].draw_sums((40_000, 2), np.array([1, 3], dtype=np.float32), stream(0))
    for column, terms in enumerate((1, 3)):
        summed = LAWS[family].rvs(size=(terms, 40_000), random_state=1).sum(axis=0) / math.sqrt(terms)
        assert stats.ks_2samp(direct[:, column], summed).pvalue > 0.01


@pytest.mark.parametrize(("family", "expected"), [("laplace", [6 / 7, 8 / 7]), ("gaussian", [1.2, 1.6])])
def test_clipping_uses_the_familys_norm(family, expected):
    clipped = Noise(family=family, clip_norm=2).clip(torch.tensor([[3.0, 4], [0.3, 0.4], [0, 0]]))
    np.testing.assert_allclose(clipped, [expected, [0.3, 0.4], [0, 0]], rtol=1e-6)


@pytest.mark.parametrize(("adjacency", "sensitivity"), [("replace", 6), ("zero", 3)])
def test_analytic_calibration_meets_its_definition(adjacency, sensitivity):
    declared = {"epsilon": 2, "clip_norm": 3, "calibration": "analytic", "adjacency": adjacency}
    assert Noise(**declared).noise_scale == sensitivity / 2
    gaussian = Noise(family="gaussian", delta=1e-5, **declared)
    ratio = sensitivity / gaussian.noise_scale
    delta = stats.norm.cdf(ratio / 2 - 2 / ratio) - math.exp(2) * stats.norm.cdf(-ratio / 2 - 2 / ratio)
    assert delta == pytest.approx(1e-5, rel=1e-4) and gaussian.epsilon_at(1) == pytest.approx(2)


def test_a_budget_per_vector_composes_over_an_image():
    declared = {"epsilon": 1, "clip_norm": 1, "calibration": "analytic"}
    assert Noise(family="gaussian", delta=1e-5, **declared).epsilon_per_image(256) == pytest.approx(
        27, abs=0.5
    )
    assert Noise(**declared).epsilon_per_image(256) == 256
    assert Noise().epsilon_per_image(256) == math.inf


def test_pixel_noise_stays_inside_its_region():
    region = np.arange(100 * 100).reshape(100, 100) < 5000
    noised = perturb(Image.new("RGB", (100, 100), (128,) * 3), region, Noise(scale=0.04), Site(0, "a"))
    change = np.abs(np.asarray(noised, dtype=float) - 128)
    assert not change[~region].any() and change[region].mean() == pytest.approx(0.04 * 255, rel=0.03)
