from dataclasses import replace

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from skimage.metrics import structural_similarity

from bodhi_exp.core.errors import InputError
from bodhi_exp.redaction.base import Redaction
from bodhi_exp.training import client
from bodhi_exp.training.checkpoints import Checkpoints
from bodhi_exp.training.client import Client
from bodhi_exp.training.paradigms import Federated, Split, UShaped
from bodhi_exp.training.regularisers import Exposure, NoPeek, ResSfl, distance_correlation, ssim
from bodhi_exp.training.tuning import pretrained
from tests.training.small import final_weights, small_run, trained

SHORT = {"batch_size": 4, "accumulation": 1}


def test_distance_correlation_of_the_textbook_example():
    first, second = torch.tensor([[1.0, 2, 3, 4, 5], [1, 2, 9, 4, 4]])[..., None]
    assert distance_correlation(first, second) == pytest.approx(0.762676, abs=1e-6)


@given(st.integers(0, 99), st.integers(3, 9))
def test_distance_correlation_is_szekelys_sum_of_three_means(seed, count):
    def covariance(x, y):
        a, b = (np.linalg.norm(rows[:, None] - rows, axis=2) for rows in (x, y))
        return (a * b).mean() + a.mean() * b.mean() - 2 * np.einsum("kl,km->", a, b) / count**3

    x, y = np.split(np.random.default_rng(seed).normal(size=(count, 5)), [2], axis=1)
    expected = (covariance(x, y) / (covariance(x, x) * covariance(y, y)) ** 0.5) ** 0.5
    assert distance_correlation(torch.tensor(x), torch.tensor(y)) == pytest.approx(expected, abs=1e-5)


@pytest.mark.parametrize(("unit", "offset"), [(1, 0), (1, 1000), (1e25, 0)])
def test_distance_correlation_and_its_gradient_match_float64_on_wide_rows_with_a_repeat(unit, offset):
    def exact(*tables):
        a, b = ((rows[:, None] - rows).norm(dim=2) for rows in tables)
        a, b = (d - d.mean(0) - d.mean(1, keepdim=True) + d.mean() for d in (a, b))
        return ((a * b).sum() / (a.norm() * b.norm())).sqrt()

    torch.manual_seed(0)
    pixels, sent = torch.rand(6, 5), unit * torch.randn(6, 3) @ torch.randn(3, 100_000) + offset
    pixels[1], sent[1] = pixels[0], sent[0]
    wide = sent.double().requires_grad_()
    found, expected = distance_correlation(pixels, sent.requires_grad_()), exact(pixels.double(), wide)
    (found + expected).backward()
    assert found.item() == pytest.approx(expected.item(), abs=1e-5)
    assert (sent.grad - wide.grad).norm() < 1e-3 * wide.grad.norm()


def test_ssim_is_scikit_images():
    first, noise = np.random.default_rng(0).random((2, 3, 32, 32))
    second = 0.6 * first + 0.4 * noise
    expected = structural_similarity(first, second, channel_axis=0, data_range=1)
    assert ssim(torch.tensor(first)[None], torch.tensor(second)[None]) == pytest.approx(expected)


def test_ressfl_penalises_only_what_its_inverter_gets_above_the_threshold():
    torch.manual_seed(0)
    colours = torch.rand(8, 3, 4, 4)
    images = torch.nn.functional.interpolate(colours, (32, 32), mode="bilinear")
    rows = (colours.flatten(2).mT @ torch.randn(3, 16) + torch.randn(16)).requires_grad_()
    exposure = Exposure(images, list(rows), [torch.arange(16)] * 8, [(4, 4)] * 8)
    penalty = ResSfl().penalty(16, torch.device("cpu"))
    untrained = [penalty(exposure, turn) for turn in range(1, 5)]
    assert len({value.item() for _, value, _ in untrained}) == 1 and untrained[0][0] == 0
    loss, value, mismatched = [penalty(exposure, 5 * turn) for turn in range(60)][-1]
    assert value > 0.5 > mismatched and loss.item() == pytest.approx(0.3 * (value.item() - 0.5))
    assert rows.grad is None and torch.autograd.grad(loss, rows)[0].any()


@pytest.mark.parametrize("paradigm", [Split(clients=1), UShaped(clients=1)])
def test_nopeek_lowers_the_correlation_and_at_no_weight_changes_nothing(vlm, tmp_path, paradigm):
    plain, idle, strong = (
        trained(vlm, tmp_path / str(n), paradigm, regulariser=one, learning_rate=0.02, steps=4, **SHORT)
        for n, one in enumerate([None, NoPeek(weight=0), NoPeek(weight=100)])
    )
    torch.testing.assert_close(final_weights(idle), final_weights(plain))
    assert strong.history()[-1]["regulariser_value"] < idle.history()[-1]["regulariser_value"]


def test_ressfl_starts_from_its_pretrained_client_and_resumes_with_its_inverter(vlm, tmp_path, monkeypatch):
    settings = ResSfl(threshold=0, every=2, weight=5, pretraining_steps=2)
    first = pretrained(small_run(vlm, tmp_path / "whole", Split(clients=1), regulariser=settings, **SHORT))
    assert all(values.any() for values in first.plan.start.weights.values())
    cut, save = replace(first, plan=replace(first.plan, folder=tmp_path / "cut")), Checkpoints.save

    def interrupted(self, round_number, *state):
        if round_number == 2:
            raise KeyboardInterrupt
        save(self, round_number, *state)

    cut.prepare("in_process")
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Checkpoints, "save", interrupted)
        cut.train("in_process")
    for run in (first, cut):
        run.prepare("in_process")
        run.train("in_process")
    torch.testing.assert_close(final_weights(cut), final_weights(first), rtol=0, atol=0)


def test_a_regulariser_needs_a_cut_and_a_batch(vlm, tmp_path):
    with pytest.raises(InputError, match="paradigm=split"):
        small_run(vlm, tmp_path, Federated(clients=1), regulariser=NoPeek(), **SHORT)
    with pytest.raises(InputError, match="batch_size"):
        small_run(vlm, tmp_path, Split(clients=1), regulariser=NoPeek())


def test_ressfl_keeps_the_inverter_that_it_pretrained(vlm, tmp_path):
    run = pretrained(
        small_run(vlm, tmp_path, Split(clients=1), regulariser=ResSfl(pretraining_steps=3), **SHORT)
    )
    state = Client(run.plan, 1, run.shards[0], vlm.device).penalty.state()
    assert {int(values) for name, values in state.items() if name.startswith("step/")} == {3}


def test_a_regulariser_sees_nothing_that_was_blanked(vlm, tmp_path, monkeypatch):
    class Everything(Redaction):
        def find(self, picture, cache):
            return torch.tensor([[0.0, 0, 1, 1]])

    seen, run = [], small_run(vlm, tmp_path, Split(clients=1), regulariser=NoPeek(), rounds=1, **SHORT)
    run = replace(run, plan=replace(run.plan, pipeline=replace(run.plan.pipeline, redaction=Everything())))
    monkeypatch.setattr(client, "Exposure", lambda *parts: seen.append(parts[0]) or Exposure(*parts))
    run.prepare("in_process")
    run.train("in_process")
    assert torch.cat(seen).unique().tolist() == [pytest.approx(128 / 255)]
