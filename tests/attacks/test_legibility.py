"""The eye chart: what is printed, what is read, and what is scored with nothing to read."""

from itertools import combinations

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image
from scipy import stats
from torch.nn import functional

import bodhi_exp
from bodhi_exp.attacks import effort
from bodhi_exp.attacks.scoring.chart_scores import chart_result
from bodhi_exp.attacks.secrets.framing import Framing
from bodhi_exp.core.errors import InputError
from bodhi_exp.core.geometry import render
from bodhi_exp.data.charts import crowded_chart, printed, standard_chart
from tests.training.small import scene

IMAGES = [scene(seed)[0] for seed in range(8)]


@given(st.integers(0, 2**32), st.sampled_from([standard_chart, crowded_chart]))
def test_codes_lie_within_the_picture_and_apart(seed, layout):
    boxes = [code.place.box for code in layout(np.random.default_rng(seed))]
    assert len(boxes) >= 4 and np.min(boxes) >= 0 and np.max(boxes) <= 1 + 1e-9
    for first, second in combinations(boxes, 2):
        overlaps = [min(first[n + 2], second[n + 2]) - max(first[n], second[n]) for n in (0, 1)]
        assert min(overlaps) < 1e-9


@settings(max_examples=8)
@given(st.integers(0, 2**32))
def test_the_ink_has_the_stated_height_and_lies_where_the_attacker_is_told(seed):
    for code, height in zip(standard_chart(np.random.default_rng(seed)), (8, 12, 18, 26), strict=True):
        is_ink = np.asarray(printed(Image.new("RGB", (896, 896), "white"), [code])).max(axis=2) < 140
        rows, columns = (np.flatnonzero(is_ink.any(axis=axis)) / 896 for axis in (1, 0))
        assert 224 * np.ptp(rows) == pytest.approx(height, rel=0.09)
        middle = [(columns[0] + columns[-1]) / 2, (rows[0] + rows[-1]) / 2]
        assert code.place.centres().mean(axis=0) == pytest.approx(middle, abs=0.1 * code.place.height)


def codes(rng, charts):
    return np.char.zfill(rng.integers(10**6, size=(charts, 4)).astype("U6"), 6)


def test_the_scores_are_those_of_a_count_by_hand():
    truths = codes(np.random.default_rng(0), 10)
    guesses = truths.copy()
    guesses[:, 0] = "xxxxxx"
    guesses[:6, 1] = [code[:3] + "xxx" for code in truths[:6, 1]]
    guesses[:5, 2] = [code[:5] + "x" for code in truths[:5, 2]]
    result = chart_result(guesses, truths, list("abcdefghij"), 448, ())
    assert result.chart["height"].tolist() == [16, 24, 36, 52]
    assert result.chart["digits"].tolist() == pytest.approx([0, 0.7, 55 / 60, 1])
    assert result.chart["codes"].tolist() == [0, 0.4, 0.5, 1] and result.figures["smallest_read"] == 36
    assert result.main.estimate.value == pytest.approx(result.chart["digits"].mean())
    exact = stats.binomtest(10, 10).proportion_ci()
    assert result.chart["codes_low"][3] == pytest.approx(exact.low)


def test_guessing_seldom_passes_for_reading():
    rng, scenes = np.random.default_rng(0), [str(number % 12) for number in range(48)]
    results = [chart_result(codes(rng, 48), codes(rng, 48), scenes, 224, ()) for _ in range(300)]
    assert sum(result.works for result in results) <= 0.025 * 300
    assert all(result.figures["smallest_read"] is None for result in results)


def patches(pixels):
    return functional.pixel_unshuffle(pixels.mean(dim=1, keepdim=True), 8)


def shuffled(features):
    tokens = features.flatten(2).mT
    return tokens[:, torch.randperm(tokens.shape[1])]


@pytest.fixture
def read(monkeypatch, shared_controls):
    monkeypatch.setitem(
        effort.BUDGETS, "quick", effort.Budget(0, 40, 0, 120, 0, 12, charts=40, encoder_gflops=1)
    )

    def measure(encoder, defence=None):
        return bodhi_exp.measure_leakage(encoder, IMAGES, defence, "legibility", size=112, effort="quick")

    return measure


def test_large_print_is_read_and_noise_alone_is_not(read):
    found = read(patches, torch.randn_like)["legibility"]
    assert found.metrics["digits_undefended"] > 0.6 and found.conclusion == "not detected"
    assert found.metrics["digits_low"] < 0.1 < found.metrics["digits_high"]
    assert found.metrics["smallest_read"] is None and found.chart["height"].tolist() == [4, 6, 9, 13]
    assert (found.metrics["effort"], found.metrics["attacks_version"]) == ("quick", effort.ATTACKS_VERSION)


def test_the_reader_adapts_to_a_rotation_and_shuffled_tokens_still_give_digits_away(read):
    rotation = torch.linalg.qr(torch.randn(64, 64, generator=torch.Generator().manual_seed(0)))[0]
    found = read(patches, lambda features: torch.einsum("ij,njhw->nihw", rotation, features))[
        "legibility"
    ].metrics
    assert found["digits_lead"] > 0.8 * (found["digits_undefended"] - 0.1)
    assert read(patches, shuffled)["legibility"].conclusion == "leaks"


def test_one_vector_is_read_too_and_the_shared_page_holds_no_chart(tmp_path):
    result = bodhi_exp.measure_leakage(
        lambda x: patches(x).mean(dim=(2, 3)), IMAGES, attacks="legibility", size=32
    )
    result.save(tmp_path)
    assert result["legibility"].conclusion == "no conclusion" and (tmp_path / "eye_chart.csv").is_file()
    assert "data:image" in (tmp_path / "report.html").read_text()
    assert "data:image" not in (tmp_path / "summary.html").read_text()


def test_stored_features_cannot_be_shown_a_chart():
    with pytest.raises(InputError, match="legibility runs the encoder on other pictures"):
        bodhi_exp.measure_leakage(np.zeros((8, 4)), IMAGES, attacks="legibility")


@pytest.mark.parametrize(
    ("frame", "zooms", "anchors"),
    [
        (lambda x: x, (1, 1), (0.5, 0.5)),
        (lambda x: x[..., 8:-8, 8:-8], (112 / 96, 112 / 96), (0.5, 0.5)),
        (lambda x: functional.pad(x, (0, 0, 0, 32)), (112 / 144, 1), (0, 0.5)),
        (torch.randn_like, (1, 1), (0.5, 0.5)),
    ],
    ids=["whole", "centre crop", "padded below", "noise"],
)
def test_the_reader_finds_what_part_of_the_picture_the_grid_covers(frame, zooms, anchors):
    charts = [standard_chart(np.random.default_rng(seed)) for seed in range(32)]
    pixels = torch.stack(
        [render(printed(IMAGES[0].resize((112, 112)), chart), (112, 112)) for chart in charts]
    )
    found = Framing.of(functional.avg_pool2d(frame(pixels / 255), 8).permute(0, 2, 3, 1), charts)
    corners = torch.tensor([[0.1, 0.1], [0.9, 0.9]])
    assert torch.allclose(found(corners), Framing(zooms, anchors)(corners), atol=0.02)


def test_print_in_the_cells_that_a_defence_spares_is_read(read):
    found = read(lambda pixels: patches(pixels) * (torch.arange(14) < 7)[:, None])["legibility"]
    assert found.metrics["digits"] > 0.3  # half of the picture is sent
