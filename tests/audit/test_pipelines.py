"""Real pipelines get the right verdict, the true cause and its place, and the accountant's budget."""

import tracemalloc

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy import optimize, stats

import bodhi_exp
from bodhi_exp.audit.checks.grids import detect_grid
from tests.audit.test_verdict import FAMILIES, draw, judge


def audit(clean, observed, **declared):
    return bodhi_exp.audit_features(clean, observed, **{"replicates": 0, **declared})


def true_epsilon(mu, delta=1e-5):
    def excess(epsilon):
        second = np.exp(epsilon + stats.norm.logcdf(-mu / 2 - epsilon / mu))
        return stats.norm.cdf(mu / 2 - epsilon / mu) - second - delta

    return optimize.brentq(excess, 0, 1e5)


def unit(values, axis=-1):
    return values / np.linalg.norm(values, axis=axis, keepdims=True)


@pytest.fixture
def rng():
    return np.random.default_rng(0)


def test_given_a_clip_and_a_delta_epsilon_is_the_accountants(rng):
    clean = 3 * rng.standard_normal((40, 50, 32))
    observed, declared = (
        unit(clean) + rng.standard_normal(clean.shape),
        {"family": "gaussian", "clip_norm": 1},
    )
    result = audit(clean, observed, epsilon=1, delta=1e-5, **declared)
    assert result.verdict == "under_noised" and result.epsilon_hat == pytest.approx(true_epsilon(2), rel=0.01)
    assert result.metrics["epsilon_hat_per_image"] == pytest.approx(true_epsilon(2 * 50**0.5), rel=0.01)
    for paper in ({"c": 1}, {"calibration": "ratio"}):
        result = audit(clean, observed, epsilon=1, delta=1e-5, **declared, **paper)
        assert result.verdict == "consistent" and result.epsilon_hat == pytest.approx(1, rel=0.01)
        assert result.metrics["epsilon_hat_per_vector"] == pytest.approx(10, rel=0.01)
        assert "only sets the noise's scale" in result.budget[1]


def test_the_command_line_leads_with_the_budget_and_declares_nothing_for_the_user(bodhi, small_siglip):
    clipped = ["dataset=synthetic", "replicates=0", "mechanism=gaussian", "clip_norm=1", "delta=1e-5"]
    result = bodhi(*small_siglip, *clipped[1:], "scale=0.5")
    said = " ".join(result.output.split())
    assert list(result.metrics)[2:4] == ["epsilon_hat_per_vector", "epsilon_hat_per_image"]
    assert (
        result.metrics["epsilon_hat"] == pytest.approx(24.4, rel=0.05)
        and result.metrics["epsilon_declared"] is None
    )
    assert (
        "was declared The measured noise gives epsilon 2" in said
        and "per image" in said
        and "against" not in said
    )
    weak = bodhi(*clipped, "epsilon=1", "mechanism.scale=1").metrics
    assert weak["verdict"] == "under_noised" and weak["epsilon_hat"] == pytest.approx(10, rel=0.05)
    paper = bodhi(*clipped, "epsilon=1", "c=1")
    assert paper.metrics["scale_declared"] == bodhi("--rerun", paper.folder).metrics["scale_declared"] == 1
    plain = bodhi(*clipped[:3], "epsilon=1")
    assert "only sets the noise's scale" in " ".join(plain.output.split())
    assert bodhi("--rerun", plain.folder, *clipped[3:]).metrics["scale_declared"] == pytest.approx(
        7.46, abs=0.01
    )


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize(
    ("shape", "where", "place"),
    [
        ((40, 50, 64), np.s_[:10], "images 0 to 9 in"),
        ((40, 50, 64), np.s_[::4], "images 0, 4, 8, 12 and 6 more"),
        ((40, 50, 64), np.s_[..., 16:32], "channels 16 to 31 in"),
        ((40, 50, 8), np.s_[..., :2], "channels 0 to 1 in"),
        ((40, 50, 64), np.s_[:, 0], "position 0 in"),
        ((2000, 16), np.s_[:500], "vector"),
    ],
)
@pytest.mark.parametrize("factor", [0.1, 0.5])
def test_weak_images_or_channels_are_under_noised_and_named(rng, family, shape, where, place, factor):
    clean, noise = rng.standard_normal(shape), draw(rng, family, shape)
    noise[where] *= factor
    result = audit(clean, clean + noise, family=family, scale=1, clip_norm=1000)
    if place == "vector" and factor == 0.5:  # no one short vector stands out
        assert result.flagged and "seed" not in " ".join(result.findings)
        return
    assert result.verdict == "under_noised" and place in result.findings[0] and not result.interval_reliable
    assert all(finding.startswith("Scale") for finding in result.findings)
    assert "Where it is weakest" in result.budget[0]


@pytest.mark.parametrize(
    "factors",
    [
        [(np.s_[:10], 0.5), (np.s_[3], 0.4)],
        [(np.s_[:10], 0.5), (np.s_[30, 7], 0.05)],
        [(np.s_[..., :16], 0.6), (np.s_[..., 3], 0.5)],
        [(np.s_[:, 0], 0.75)],
        [(np.s_[5, 5], 30), (np.s_[9, 9], 0.1)],
    ],
)
def test_the_budget_is_that_of_the_weakest_place(rng, factors):
    clean, scales = rng.standard_normal((40, 50, 256)), np.ones((40, 50, 256))
    for where, factor in factors:
        scales[where] *= factor
    result = audit(clean, clean + scales * rng.laplace(size=clean.shape), scale=1, clip_norm=1000)
    assert result.verdict == "under_noised"
    assert result.metrics["epsilon_hat_per_vector"] == pytest.approx(2000 / scales.min(), rel=0.15)


def test_nothing_is_said_of_an_epsilon_or_of_images_that_were_not_given(rng):
    clean = [rng.standard_normal((30, 10, 16)), rng.standard_normal((30, 16))]
    result = audit(clean, [x + rng.laplace(0, 10, x.shape) for x in clean], clip_norm=1000)
    assert np.isnan(result.metrics["epsilon_declared"]) and "Neither epsilon nor scale" in " ".join(
        result.notes
    )
    assert "epsilon_hat_per_vector" in result.metrics and "epsilon_hat_per_image" not in result.metrics


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("shape", [(200, 200, 64), (9000, 4, 16), (40_000, 1, 16)])
def test_one_repeated_image_is_found_wherever_it_lies(rng, shape, dtype):
    clean, noise = rng.standard_normal(shape, dtype=np.float32), rng.laplace(size=shape).astype(np.float32)
    noise[-3] = noise[len(noise) // 2]
    result = judge(clean, torch.from_numpy(clean + noise).to(dtype))
    if dtype == torch.bfloat16 and shape[1] == 1:  # sixteen rounded values are too few
        assert "near ones in each layer's first 32,768" in " ".join(result.notes)
    else:
        assert (
            result.verdict == "mismatch" and f"The repeats are in image {shape[0] - 3}." in result.findings[0]
        )


def test_two_workers_with_one_seed_are_found_in_little_memory(rng):
    clean = rng.standard_normal((128, 576, 128), dtype=np.float32)
    observed = clean + np.tile(rng.standard_normal((64, 576, 128), dtype=np.float32), (2, 1, 1))
    tracemalloc.start()
    result = judge(clean, observed, family="gaussian")
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert result.verdict == "mismatch" and "images 64 to 127" in result.findings[0]
    assert peak < clean.nbytes * 1.5 and "sought in the first" in " ".join(result.notes)


def quantised(values, axis=None, levels=127, affine=False):
    low = values.min(axis=axis, keepdims=True) * affine
    step = np.abs(values - low).max(axis=axis, keepdims=True) / levels
    return (np.round((values - low) / step) * step + low).astype(np.float32)


ROUNDINGS = {
    "tensor": quantised,
    "image": lambda x: quantised(x, (1, 2)),
    "vector": lambda x: quantised(x, 2),
    "channel": lambda x: quantised(x, (0, 1)),
    "uint8": lambda x: quantised(x, None, 255, True),
    "int16": lambda x: quantised(x, None, 32767),
    "saved as half": lambda x: quantised(x).astype(np.float16),
    "vector, saved as half": lambda x: quantised(x, 2).astype(np.float16),
    "vector, saved as bfloat16": lambda x: torch.from_numpy(quantised(x, 2)).bfloat16(),
    "saved as bfloat16": lambda x: torch.from_numpy(quantised(x)).bfloat16(),
    "groups of 32": lambda x: quantised(x.reshape(-1, 32), 1).reshape(x.shape),
    "whole numbers": lambda x: np.round(x).astype(np.int16),
    "float8": lambda x: torch.from_numpy(x).to(torch.float8_e4m3fn),
}


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("name", ROUNDINGS)
def test_rounding_to_a_grid_is_no_fault_and_hides_none(rng, family, name):
    if name == "float8" and torch.__version__ < "2.10":
        pytest.skip("PyTorch 2.9 cannot index float8")
    clean = (2 * rng.standard_normal((40, 60, 96))).clip(0).astype(np.float32)
    noise, rounded = 1.5 * draw(rng, family, clean.shape), ROUNDINGS[name]
    result = judge(clean, rounded(clean + noise), family=family, scale=1.5)
    assert result.verdict == "consistent" and result.interval[0] < 1.003 and result.interval[1] > 0.997, (
        result.findings
    )
    assert judge(clean, rounded(clean + 0.85 * noise), family=family, scale=1.5).verdict == "under_noised"
    assert judge(clean, rounded(clean), family=family, scale=1.5).verdict == "under_noised"
    noise[7] = 0
    assert judge(clean, rounded(clean + noise), family=family, scale=1.5).verdict == "under_noised"
    noise[7] = noise[30]
    assert judge(clean, rounded(clean + noise), family=family, scale=1.5).verdict == "mismatch"


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("step", [0.7, 1.5])
def test_a_coarse_grid_hides_no_repeat_and_adds_nothing_to_the_budget(rng, family, step):
    clean = rng.standard_normal((300, 20, 128))
    clean[150:], noise = clean[:150], draw(rng, family, clean.shape)  # the same images twice are no fault

    def result():
        return audit(clean, np.round((clean + noise) / step) * step, family=family, scale=1, clip_norm=1000)

    correct, true = result(), 2000 if family == "laplace" else None
    assert not correct.flagged and "too coarsely for most checks" in " ".join(correct.notes)
    assert true is None or true * 0.995 < correct.metrics["epsilon_hat_per_vector"] < true * 1.2
    noise[280] = noise[200]
    assert result().verdict == "mismatch" and "image 280" in result().findings[0]


@pytest.mark.parametrize("cast", [np.floor, np.trunc])
def test_a_biased_rounding_is_flagged_and_named_as_a_possible_cause(rng, cast):
    clean = rng.standard_normal((100, 20, 64))
    result = audit(clean, cast((clean + rng.laplace(size=clean.shape)) / 0.3) * 0.3, scale=1)
    assert result.flagged and "bare cast to integers" in " ".join(result.notes)


def test_a_grid_that_cannot_be_detected_can_be_declared(rng):
    clean = rng.standard_normal((2000, 12, 8)).clip(0)
    observed = quantised(clean + rng.laplace(size=clean.shape), 2).reshape(2000, 96)  # in groups of eight
    assert "widest step as grid" in audit(clean.reshape(2000, 96), observed, epsilon=1).findings[0]
    assert audit(clean.reshape(2000, 96), observed, epsilon=1, grid=0.12).verdict == "consistent"


@given(st.integers(0, 999), st.integers(1, 300), st.integers(1, 80), st.sampled_from([0, 50, 1e4]))
def test_continuous_values_have_no_grid(seed, vectors, dim, mean):
    values = np.random.default_rng(seed).laplace(mean, size=(vectors, dim))
    assert detect_grid(values if mean else values.astype(np.float32)) is None


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("dim", [12, 64, 768])
def test_half_precision_alone_is_no_grid(rng, dtype, dim):
    clean = rng.standard_normal((500, dim)).clip(0)
    result = judge(clean, torch.from_numpy(clean + rng.laplace(size=clean.shape)).to(dtype))
    assert result.verdict == "consistent" and "grid" not in " ".join(result.notes)


@pytest.mark.parametrize(("family", "power"), [("gaussian", 2), ("laplace", 1)])
@pytest.mark.parametrize("scale", [1, 3, 40])
def test_discrete_noise_on_integer_features_is_consistent(rng, family, power, scale):
    clean, support = rng.integers(0, 200, (3000, 64)), np.arange(-900, 901)
    weights = np.exp(-(np.abs(support / scale) ** power) / power)
    observed = clean + rng.choice(support, clean.shape, p=weights / weights.sum())
    assert audit(clean, observed, family=family, scale=scale).verdict == "consistent"
    assert audit(clean, observed, family=family, scale=1.5 * scale).verdict == "under_noised"


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("sparse", [True, False])
def test_a_relu_after_the_noise_is_named(rng, family, sparse):
    clean = rng.standard_normal((20, 50, 64))
    clean = clean.clip(0) if sparse else clean
    result = audit(clean, (clean + draw(rng, family, clean.shape)).clip(0), family=family, epsilon=1)
    (finding,) = result.findings
    assert result.verdict == "mismatch" and "ReLU" in finding and "audit_mechanism" in finding


def test_maps_a_clip_of_the_whole_image_and_a_scale_for_each_channel(rng):
    clean, scales = rng.standard_normal((30, 16, 7, 9)), np.linspace(0.5, 2, 16)
    noise, mask = rng.standard_normal(clean.shape), rng.random((30, 1, 7, 9)) < 0.5
    options = {"family": "gaussian", "replicates": 19}
    maps = audit(clean, clean + mask * noise, scale=torch.tensor(1.0), sensitive=mask, **options)
    rows = [x.reshape(30, -1, 63).transpose(0, 2, 1) for x in (clean, clean + mask * noise, mask)]
    assert (
        maps == audit(*rows[:2], scale=1, sensitive=rows[2][..., 0], **options)
        and maps.verdict == "consistent"
    )

    observed = clean + scales[:, None, None] * noise
    result = audit(clean, observed, scale=torch.tensor(scales)[:, None, None], **options)
    assert result.verdict == "consistent" and result.bas_p_value > 0.05
    assert audit(clean, observed, scale=scales[::-1], **options).verdict == "under_noised"
    with pytest.raises(ValueError, match="3 values for 16 channels"):
        audit(clean, observed, scale=[1, 2, 3])

    whole = {"scale": 0.1, "clip_norm": 5, "delta": 1e-5, **options}
    observed = 5 * unit(clean.reshape(30, -1)).reshape(clean.shape) + 0.1 * noise
    result = audit(clean, observed, clip_scope="image", **whole)
    assert result.verdict == "consistent" and audit(clean, observed, **whole).verdict == "mismatch"
    assert result.metrics["epsilon_hat_per_image"] == pytest.approx(true_epsilon(100), rel=0.02)
    assert (
        "epsilon_hat_per_image" not in audit(clean, clean + 0.1 * noise, clip_scope="image", **whole).metrics
    )


def test_the_tolerance_forgives_a_little_too_much_and_by_default_no_shortfall(rng):
    clean = np.zeros((8000, 512), dtype=np.float32)
    noise = rng.standard_normal(clean.shape, dtype=np.float32)

    def result(factor, **options):
        return audit(clean, factor * noise, family="gaussian", scale=1, **options)

    assert (
        result(1.003).verdict == "consistent"
        and "too much noise, which the tolerance" in result(1.003).notes[0]
    )
    assert (result(1.003, tolerance=0).verdict, result(0.997).verdict) == ("over_noised", "under_noised")
    assert (
        result(1.02).verdict == "over_noised" and result(0.997, tolerance=(0.005, 0)).verdict == "consistent"
    )
