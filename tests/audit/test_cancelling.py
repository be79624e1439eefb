"""Noise whose every value has the right law, and which cancels when values are pooled."""

import numpy as np
import pytest
import torch
from PIL import Image
from scipy import stats

from bodhi_exp.audit.checks.pixel_pooling import cancelling_pixel_noise
from bodhi_exp.audit.checks.pooling import Pools, too_small_p
from tests.audit.test_verdict import FAMILIES, draw, judge

LAWS = {"laplace": stats.laplace, "gaussian": stats.norm}


def centred(noise, axis, share=1.0):
    """The noise less a share of its mean, at its old variance."""
    left = noise - share * noise.mean(axis=axis, keepdims=True)
    return left * noise.std() / left.std()


def in_batches(noise, size, share=1.0):
    return np.concatenate(
        [centred(part, 0, share) for part in np.split(noise, range(size, len(noise) - 1, size))]
    )


def in_windows(noise, side, share=1.0):
    """A map's border, which no whole window covers, is left alone."""
    end = noise.shape[-1] // side * side
    windows = noise[..., :end, :end].reshape(*noise.shape[:2], -1, side, end // side, side)
    noise[..., :end, :end] = centred(windows, (3, 5), share).reshape(*noise.shape[:2], end, end)
    return noise


def opposite_in_half_the_channels(noise):
    noise[300:, ::2] = -noise[:200, ::2]
    return noise


FAULTS = {
    "the batch": ((500, 64), lambda u: centred(u, 0)),
    "a batch of narrow vectors": ((3000, 2), lambda u: centred(u, 0)),
    "a batch too long for the sample": ((40_000, 8), lambda u: centred(u, 0)),
    "the batch, in part": ((500, 64), lambda u: centred(u, 0, 0.6)),
    "mini-batches of 37, in part": ((1000, 64), lambda u: in_batches(u, 37, 0.3)),
    "mini-batches of 300": ((1000, 16), lambda u: in_batches(u, 300)),
    "mini-batches of images, in part": ((60, 20, 16), lambda u: in_batches(u, 20, 0.3)),
    "an image's tokens": ((4, 196, 32), lambda u: centred(u, 1)),
    "an image's tokens, in part": ((30, 49, 32), lambda u: centred(u, 1, 0.25)),
    "all of an image": ((8, 49, 32), lambda u: centred(u, (1, 2))),
    "all values": ((500, 64), lambda u: centred(u, None)),
    "windows of a map": ((4, 16, 16, 16), lambda u: in_windows(u, 7)),
    "windows of a map, in part": ((12, 32, 14, 14), lambda u: in_windows(u, 4, 0.4)),
    "channels, in part": ((500, 200), lambda u: centred(u, 1, 0.3)),
    "groups of channels, in part": ((40, 768), lambda u: in_batches(u.T, 48, 0.3).T),
    "distant pairs in some channels": ((500, 64), opposite_in_half_the_channels),
    "one pair, late": ((3000, 64), lambda u: np.vstack([u[:-1], -u[1234]])),
    "one narrow pair": ((3000, 8), lambda u: np.vstack([u[:-1], -u[1234]])),
    "mirrored pairs": ((1001, 8), lambda u: np.vstack([u[:501], -u[499::-1]])),
}


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("name", FAULTS)
def test_noise_that_cancels_is_a_mismatch(name, family):
    rng, (shape, fault) = np.random.default_rng(0), FAULTS[name]
    clean = rng.standard_normal(shape, dtype=np.float32)
    result = judge(clean, clean + fault(draw(rng, family, shape)).astype(np.float32), family=family)
    assert result.verdict == "mismatch" and result.findings[0].startswith("Independence")


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize(
    "kind", ["Sobol", "strata of a channel", "strata of a vector", "strata of all values"]
)
def test_noise_that_is_spread_too_evenly_is_a_mismatch(kind, family):
    rng = np.random.default_rng(0)
    uniform = {
        "Sobol": lambda: stats.qmc.Sobol(64, seed=0).random(512),
        "strata of a channel": lambda: stats.qmc.LatinHypercube(64, seed=0).random(512),
        "strata of a vector": lambda: stats.qmc.LatinHypercube(512, seed=0).random(64).T,
        "strata of all values": lambda: stats.qmc.LatinHypercube(1, seed=0).random(512 * 64).reshape(512, 64),
    }[kind]()
    clean = rng.standard_normal(uniform.shape)
    assert judge(clean, clean + LAWS[family].ppf(uniform), family=family).verdict == "mismatch"


def test_noise_that_cancels_over_many_layers_is_named():
    clean, noise = np.random.default_rng(0).standard_normal((2, 24, 20, 16))
    result = judge(list(clean), list(clean + centred(noise, 0)), family="gaussian")
    assert result.verdict == "mismatch" and "mean over the layers of width 16" in result.findings[0]


def test_noise_that_cancels_over_each_images_marked_tokens_is_named():
    rng = np.random.default_rng(0)
    clean, marked = rng.standard_normal((12, 196, 16)), rng.random((12, 196)) < 0.3
    observed = clean.copy()
    for image, mask in zip(observed, marked, strict=True):
        image[mask] += centred(rng.standard_normal((mask.sum(), 16)), 0)
    result = judge(clean, observed, sensitive=marked, family="gaussian")
    assert result.verdict == "mismatch" and "vectors of an image" in result.findings[0]


@pytest.mark.parametrize("step", [0.1, 1.0])
def test_rounding_does_not_hide_it(step):
    clean, noise = np.random.default_rng(0).standard_normal((2, 500, 128))
    observed = step * np.round((5 * clean + centred(noise, 0)) / step)
    assert "cancels" in judge(5 * clean, observed, family="gaussian").findings[0]


def test_a_mechanism_that_centres_what_it_is_given_is_a_mismatch():
    class Centring:
        def apply(self, values, site):
            return values + torch.from_numpy(centred(site.stream().laplace(size=values.shape), 0))

    assert judge(np.random.default_rng(0).standard_normal((500, 64)), None, Centring()).verdict == "mismatch"


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("size", [2, 5, 40])
def test_the_bound_holds_for_independent_noise(family, size):
    rng = np.random.default_rng(0)
    for number in (1, 8):
        noise = draw(rng, family, (4000, number, size))
        sums = np.stack([noise.sum(axis=2), np.square(noise).sum(axis=2)], axis=1)
        p = np.array([too_small_p(Pools.of(one).ratios / number, number) for one in sums])
        assert all((p <= level).mean() <= level for level in (0.01, 0.05, 0.3))


@pytest.mark.parametrize("scale", [0.3, 12, 1000])
def test_correct_noise_on_pixels_passes_though_it_is_clamped_in_opposite_directions(scale):
    rng = np.random.default_rng(0)
    clean = np.resize(np.array([0, 255, 2, 253, 30, 225, 128, 127], np.uint8), (3, 64, 64, 4)).T
    observed = (clean + scale * rng.laplace(size=clean.shape)).clip(0, 255).round().astype(np.uint8)
    pictures = ([Image.fromarray(one) for one in side] for side in (clean, observed))
    assert not cancelling_pixel_noise(*pictures, np.ones((4, 64, 64), bool), rng)
